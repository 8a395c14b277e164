"""Opens the device of a package, or of each of its stages."""

from collections.abc import Callable

from msgspec.structs import replace

from runtime import backends
from runtime.execution.device import Device
from runtime.package.folder import Package
from runtime.package.manifest import VISION_PROGRAMS


def split_stages(package: Package) -> tuple[Package, Package | None]:
    """The package itself, or its language stage and its vision stage, each as a package for one device."""
    manifest = package.manifest
    if not manifest.vision:
        return package, None

    def stage(sees: bool, **changes: object) -> Package:
        programs = tuple(program for program in manifest.programs if (program.kind in VISION_PROGRAMS) == sees)
        kernels = {call.kernel: manifest.kernels[call.kernel] for program in programs for call in program.calls}
        return Package(package.folder, replace(manifest, programs=programs, kernels=kernels, vision=None, **changes))

    site, bindings = manifest.vision.site, manifest.vision.bindings
    return stage(False), stage(True, device=site.device, ordinal=site.ordinal, dtype=site.dtype, bindings=bindings)


def lightest_device(package: Package) -> Device:
    """It imports torch only if one of the package's backends needs that."""
    manifest = package.manifest
    if any(backends.find(name).NEEDS_TORCH for name in manifest.bindings):
        from runtime.execution.torch_device import TorchDevice

        return TorchDevice(manifest.device, manifest.ordinal)
    from runtime.execution.cuda_device import CudaDevice

    return CudaDevice(manifest.ordinal)


def open_device(package: Package, opener: Callable[[Package], Device]) -> Device:
    """Refuses a package that was built for another machine."""
    manifest = package.manifest
    try:
        used = [backends.find(name) for name in manifest.bindings]
        device = opener(package)
    except backends.NoGpuError:
        wanted = f"cuda:{manifest.ordinal}, which is not" if manifest.ordinal else "an NVIDIA GPU, and none is"
        raise package.foreign(f"it was built for {wanted} visible") from None
    for backend, built in zip(used, manifest.bindings.values(), strict=True):
        here = backend.binding(manifest.device)
        for key, value in built.items():
            if here.get(key) != value:
                device.close()
                raise package.foreign(f"its kernels are bound to {key} {value}, and this machine has {here.get(key)}")
    return device
