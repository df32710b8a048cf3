"""A plugin that lets gpt-oss run on SGLang's plain attention, which takes no sinks."""


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def forward(original, *arguments, sinks=None, **options):
        return original(*arguments, **options)

    target = (
        "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend.forward_extend"
    )
    HookRegistry.register(target, forward, HookType.AROUND)
