"""The packages and the CPU kernels. Everything else about the build is in pyproject.toml."""

from glob import glob

from setuptools import Extension, find_namespace_packages, setup

# Top-level packages named app or configs would collide with users' own modules.
FOLDERS = {"raysponse": "app/raysponse", "raysponse.deployments": "deployments", "raysponse.configs": "configs"}
NATIVE = "app/raysponse/backend/cpu/native"

kernels = Extension(
    "raysponse.backend.cpu._kernels",
    sources=sorted(glob(f"{NATIVE}/**/*.c", recursive=True)),
    depends=sorted(glob(f"{NATIVE}/**/*.h", recursive=True)),
    include_dirs=sorted(glob(f"{NATIVE}/**/", recursive=True)),
    libraries=["m"],
    extra_compile_args=["-O3", "-std=gnu11", "-pthread", "-fvisibility=hidden", "-fno-strict-aliasing", "-fno-wrapv"],
    extra_link_args=["-pthread"],
    py_limited_api=True,
    optional=True,  # With no compiler, or on another processor, the torch path runs.
)

packages = list(FOLDERS)
for package, folder in FOLDERS.items():
    inner = find_namespace_packages(folder, exclude=["*__pycache__", "*.native*"])
    packages += [f"{package}.{name}" for name in inner]

setup(
    packages=packages,
    package_dir=FOLDERS,
    ext_modules=[kernels],
    include_package_data=False,
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
