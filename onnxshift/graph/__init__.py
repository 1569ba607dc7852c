"""Loading, reading, editing and saving ONNX graphs. Nothing here knows our ops or the runtime.

`parse`, `protos` and `external` work without onnx-ir, which is slow to import, so this file imports nothing.
"""
