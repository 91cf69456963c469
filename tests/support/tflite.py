"""Writes small TFLite files with LiteRT's own schema classes, and runs them on LiteRT."""

import io
import zipfile

import numpy as np
import pytest

TYPE_NAMES = {"float32": "FLOAT32", "float16": "FLOAT16", "int32": "INT32", "int64": "INT64"}
TYPE_NAMES |= {"uint8": "UINT8", "int8": "INT8"}
SSD_SIZE, SSD_CLASS_COUNT = 64, 3


class ModelWriter:
    """Tensors are indices. An array among an operator's inputs becomes a constant."""

    def __init__(self):
        self.schema = schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model = schema.ModelT(3, [], [self.graph], buffers=[schema.BufferT()], metadata=[])

    def add_buffer(self, content):
        self.model.buffers.append(self.schema.BufferT(np.frombuffer(content, np.uint8)))
        return len(self.model.buffers) - 1

    def add_tensor(self, shape, dtype="float32", quantization=None, data=None):
        tensor = self.schema.TensorT(list(shape), name=f"tensor_{len(self.graph.tensors)}")
        tensor.type = getattr(self.schema.TensorType, TYPE_NAMES[dtype])
        if quantization:
            scale, zero_point = map(np.atleast_1d, quantization)
            tensor.quantization = self.schema.QuantizationParametersT(
                scale=scale.tolist(), zeroPoint=zero_point.tolist()
            )
        if data is not None:
            tensor.buffer = self.add_buffer(np.asarray(data, dtype).tobytes())
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def add_input(self, *arguments):
        self.graph.inputs.append(self.add_tensor(*arguments))
        return self.graph.inputs[-1]

    def add_operator(self, name, inputs, outputs, options=None, custom_options=None):
        """`outputs` is a list of tensors or one shape. `options` is (table name, fields)."""
        code = getattr(self.schema.BuiltinOperator, name, self.schema.BuiltinOperator.CUSTOM)
        self.model.operatorCodes.append(self.schema.OperatorCodeT(min(code, 127), name, 1, code))
        operator = self.schema.OperatorT(len(self.model.operatorCodes) - 1)
        operator.inputs = [self._add_operand(item) for item in inputs]
        operator.outputs = [self.add_tensor(outputs)] if isinstance(outputs, tuple) else outputs
        if options:
            table = f"{options[0]}Options"
            operator.builtinOptionsType = getattr(self.schema.BuiltinOptions, table)
            operator.builtinOptions = getattr(self.schema, f"{table}T")(**options[1])
        if custom_options:
            from flatbuffers import flexbuffers

            operator.customOptions = list(flexbuffers.Dumps(custom_options))
        self.graph.operators.append(operator)
        return operator.outputs[0]

    def _add_operand(self, item):
        if isinstance(item, int):
            return item
        array = np.asarray(item)
        dtype = "float32" if array.dtype.kind == "f" else "int32"
        return self.add_tensor(array.shape, dtype, data=array)

    def add_metadata(self, mean, std, label_filename):
        """Adds TFLITE_METADATA, whose schema LiteRT lacks, by the indices of its fields."""
        import flatbuffers

        builder = flatbuffers.Builder()

        def create_table(offsets, byte_fields=()):
            builder.StartObject(8)
            for field, offset in offsets.items():
                builder.PrependUOffsetTRelativeSlot(field, offset, 0)
            for field, value in byte_fields:
                builder.PrependUint8Slot(field, value, 0)
            return builder.EndObject()

        def create_vector(table):
            builder.StartVector(4, 1, 4)
            builder.PrependUOffsetTRelative(table)
            return builder.EndVector()

        statistics = [builder.CreateNumpyVector(np.float32(values)) for values in (mean, std)]
        unit = create_table({1: create_table(dict(enumerate(statistics)))}, [(0, 1)])
        label_file = create_table({0: builder.CreateString(label_filename)}, [(2, 3)])
        inputs = create_vector(create_table({4: create_vector(unit)}))
        outputs = create_vector(create_table({6: create_vector(label_file)}))
        builder.Finish(create_table({3: create_vector(create_table({2: inputs, 3: outputs}))}))
        buffer = self.add_buffer(bytes(builder.Output()))
        self.model.metadata.append(self.schema.MetadataT("TFLITE_METADATA", buffer))

    def save(self, path, outputs, attachments=None):
        import flatbuffers

        self.graph.outputs, builder = outputs, flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        stream = io.BytesIO(builder.Output())
        if attachments:
            with zipfile.ZipFile(stream, "a") as archive:
                for name, text in attachments.items():
                    archive.writestr(name, text)
        path.write_bytes(stream.getvalue())
        return path


def run_litert(path, tensor):
    """Returns the outputs in the file's order, from LiteRT's reference kernels."""
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    resolver = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = litert.Interpreter(str(path), experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], tensor)
    interpreter.invoke()
    return [interpreter.get_tensor(item["index"]) for item in interpreter.get_output_details()]


def get_convolution_options(stride=1, **fields):
    return "Conv2D", {"strideW": stride, "strideH": stride, **fields}


def write_ssd(path, *, is_per_class=False, has_background=True, is_compiled=False, labels=None):
    """An SSD with random weights and a 4x4 grid of 2 anchors, with its outputs in TF2's order."""
    writer, rng = ModelWriter(), np.random.default_rng(0)
    shape, column_count = (1, SSD_SIZE, SSD_SIZE, 3), SSD_CLASS_COUNT + has_background
    if is_compiled:
        heads = [writer.add_tensor((1, 32, width)) for width in (4, column_count)]
        image = writer.add_input(shape, "uint8", (1 / 128, 128))
        writer.add_operator("edgetpu-custom-op", [image], heads)
    else:
        operands = [writer.add_input(shape), rng.normal(0, 0.05, (8, 16, 16, 3)), np.zeros(8)]
        features = writer.add_operator(
            "CONV_2D", operands, (1, 4, 4, 8), get_convolution_options(16)
        )
        heads = []
        for width in (4, column_count):
            operands = [features, rng.normal(0, 0.5, (2 * width, 1, 1, 8)), np.zeros(2 * width)]
            head = writer.add_operator(
                "CONV_2D", operands, (1, 4, 4, 2 * width), get_convolution_options()
            )
            heads.append(writer.add_operator("RESHAPE", [head, [1, 32, width]], (1, 32, width)))
        heads[1] = writer.add_operator("LOGISTIC", heads[1:], (1, 32, column_count))
    anchors = [
        ((y + 0.5) / 4, (x + 0.5) / 4, height, 0.7 - height)
        for y, x in np.ndindex(4, 4)
        for height in (0.3, 0.4)
    ]
    settings = {"max_detections": 12, "max_classes_per_detection": 1, "num_classes": 3}
    settings |= {"nms_score_threshold": 0.3, "nms_iou_threshold": 0.4}
    settings |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    settings |= {"use_regular_nms": is_per_class}
    boxes, class_ids, scores, count = outputs = [writer.add_tensor(()) for _ in range(4)]
    writer.add_operator("TFLite_Detection_PostProcess", [*heads, anchors], outputs, None, settings)
    if labels:
        writer.add_metadata([120.0, 125.0, 130.0], [100.0], "labels.txt")
    attachments = labels and {"LICENSE": "None.", "labels.txt": "\n".join(labels) + "\n"}
    return writer.save(path, [scores, boxes, count, class_ids], attachments)
