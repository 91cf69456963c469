"""ONNX Runtime's CUDA and TensorRT providers, played by its CPU provider on the fake driver."""

import onnxruntime

PROVIDERS = ["TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"]


def install(monkeypatch, device):
    """Return a list, to which each GPU session adds its providers."""
    requested, real_session = [], onnxruntime.InferenceSession
    add_entry = onnxruntime.SessionOptions.add_session_config_entry

    class Session(real_session):
        def __init__(self, content, options=None, providers=PROVIDERS[-1:], **settings):
            self._requested = [
                item if isinstance(item, tuple) else (item, {}) for item in providers
            ]
            self._stream = self._requested[0][1].get("user_compute_stream")
            requested.extend([self._requested] if self._stream else [])
            super().__init__(content, options, PROVIDERS[-1:], **settings)

        def get_providers(self):
            return [name for name, _ in self._requested]

        def run_with_iobinding(self, binding, options):
            arguments = (self, binding, options)
            device.driver.queue(
                int(self._stream), lambda: real_session.run_with_iobinding(*arguments)
            )

    def add_entry_but_allow_cpu(options, name, value):
        if name != "session.disable_cpu_ep_fallback":
            add_entry(options, name, value)

    def bind_on_host(method):
        return lambda binding, name, _, *arguments: method(binding, name, "cpu", *arguments)

    for name in ("bind_input", "bind_output"):
        method = bind_on_host(getattr(onnxruntime.IOBinding, name))
        monkeypatch.setattr(onnxruntime.IOBinding, name, method)
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: PROVIDERS)
    options_class = onnxruntime.SessionOptions
    monkeypatch.setattr(options_class, "add_session_config_entry", add_entry_but_allow_cpu)
    # The runtime allocates the outputs, so the fake driver does not know their addresses.
    monkeypatch.setattr(type(device.gpu), "validate_residency", lambda *_: None)
    return requested
