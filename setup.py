from pathlib import Path

from setuptools import find_namespace_packages, setup

setup(
    name="flytekitplugins-torchelastic",
    version="0.1.0",
    description="PyTorch elastic training on Flyte: no pod boilerplate, fast restarts, short errors",
    long_description=(Path(__file__).parent / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    packages=find_namespace_packages(include=["flytekitplugins.torchelastic*"], exclude=["*.__pycache__"]),
    package_data={"flytekitplugins.torchelastic": ["py.typed"]},
    python_requires=">=3.10,<3.13",
    install_requires=[
        "flytekit>=1.16.4,<2",
        "flytekitplugins-kfpytorch>=1.16.4,<2",
        "kubernetes",
        "torch>=2.4",
        "nvidia-ml-py>=12",
        "psutil>=5.9",
        "tenacity>=8.2",
        # flytekit brings these too, and sets their bounds.
        "click",
        "cloudpickle",
        "fsspec",
        "mashumaro",
        "pyyaml",
    ],
    extras_require={
        "examples": ["scikit-learn"],
        "test": [
            "build",
            "hypothesis",
            "pandas",
            "pyarrow",
            "pytest",
            "pytest-mock",
            "pytest-timeout",
            "pytest-xdist",
            "scikit-learn",
            "setuptools>=70.1",
        ],
        "dev": [
            "flytekitplugins-kfmpi<2",
            "import-linter",
            "lightning",
            "mypy",
            "ruff",
            "types-protobuf",
            "types-psutil",
            "types-PyYAML",
        ],
    },
    entry_points={"console_scripts": ["flyte-elastic=flytekitplugins.torchelastic.cli:main"]},
    classifiers=[
        "Intended Audience :: Science/Research",
        "Programming Language :: Python :: 3.10",
        "Programming Language :: Python :: 3.11",
        "Programming Language :: Python :: 3.12",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
)
