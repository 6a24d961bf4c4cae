"""The meaning of ONNX's operators in the IR, where no ATen call has it. Nothing here imports `onnx`."""
