"""The IR has no map types, such as that of ZipMap's output. They wait aside while a model is in it."""

import onnx
import onnx_ir as ir

_KEY = "onnxshift.map_types"


def deserialize(proto: onnx.ModelProto) -> ir.Model:
    """Uses up `proto`. Its values of map type have no type in the result."""
    graph, hidden = proto.graph, {}
    for info in (*graph.value_info, *graph.input, *graph.output):
        if _holds_map(info.type):
            hidden[info.name] = info.type.SerializeToString()
            info.ClearField("type")
    model = ir.serde.deserialize_model(proto)
    model.meta[_KEY] = hidden
    return model


def restore(model: ir.Model, proto: onnx.ModelProto) -> None:
    """Gives the serialized model's inputs and outputs their map types again."""
    for info in (*proto.graph.input, *proto.graph.output):
        if hidden := model.meta.get(_KEY, {}).get(info.name):
            info.type.ParseFromString(hidden)


def _holds_map(kind: onnx.TypeProto) -> bool:
    field = kind.WhichOneof("value")
    if field in ("sequence_type", "optional_type"):
        return _holds_map(getattr(kind, field).elem_type)
    return field == "map_type"
