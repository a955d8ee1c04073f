"""TorchX components: `torchx run components.py:NAME --help` describes each."""

import inspect
from collections.abc import Callable
from typing import Any

import torchx
from torchx import specs
from torchx.components import dist, utils
from torchx.components.structured_arg import StructuredNameArgument

from stagerun.common.errors import JobError
from stagerun.launch.builtin_schedulers import fitted
from stagerun.launch.command_line import refusing
from stagerun.launch.env_flags import check_mounts, read_pairs, torchx_checks
from stagerun.launch.pipeline import pipeline_app
from stagerun.launch.torchrun import literal, torchrun_app
from stagerun.spec.key_docs import key_help

__all__ = ["ddp", "pipeline_infer", "pipeline_train", "sh", "spmd"]

_ARGUMENTS = {
    "overrides": "key=value settings, which beat the flags and the job file",
    "config": "a YAML job file",
    "model": "hub name or folder of the model",
    "data": "the data file",
    "out": "the run folder",
    "args": "the program's arguments, passed on unchanged",
    "script": "the Python file to run",
    "m": "the Python module to run, in place of a script",
    "j": "NODESxPROCS, or MIN:MAXxPROCS for an elastic job, or a list such as 1x4,1x2 for unlike nodes. "
    "A bare number counts processes, or with -h nodes that run one process for each GPU",
    "num_replicas": "how many copies to run",
    "entrypoint": "the program that gets the arguments, in place of sh",
    "image": "the container image, for schedulers that use one",
    "name": "EXPERIMENT/RUN, of which either part may be left out. "
    "A pipeline job is otherwise named after its run folder",
    "h": "a named host type, which replaces cpu, gpu and memMB",
    "cpu": "cores for each node",
    "gpu": "GPUs for each node",
    "memMB": "memory for each node, in MB",
    "env": "environment variables, as A=1,B=2",
    "metadata": "metadata for the scheduler, as A=1,B=2",
    "max_retries": "how often the scheduler may restart a failed job",
    "mounts": "container mounts, as type=bind,src=/host,dst=/job[,readonly]",
    "debug": "True turns on torch's debugging variables",
    "rdzv_port": "the port on the first node where the nodes meet. 0 picks one at random",
    "rdzv_backend": "torchrun's rendezvous back end",
    "rdzv_conf": "more rendezvous settings, as join_timeout=600,timeout=600",
    "tee": "streams that get a rank prefix and a log file: 0 none, 1 stdout, 2 stderr, 3 both",
}
_MAIN_FLAGS = """The main flags are these. The end of this page has them all.

  --model NAME      a hub name, or the folder of a model, an adapter or a checkpoint
  --data PATH       a file, a glob, a folder or a hub name
  --out FOLDER      the run folder. The same command carries on in it after a stop
  --config FILE     a YAML file of keys
  -j NODESxPROCS    the ranks, such as 1x2
  --gpu COUNT       GPUs for each node

The first three may be in a bucket: s3://BUCKET/PATH or gs://BUCKET/PATH."""


def _describe(component: Callable[..., specs.AppDef], keys: str = "") -> None:
    """Completes the docstring that TorchX makes `--help` from, so that each argument is described once."""
    arguments = "\n".join(
        f"    {name}: {_ARGUMENTS[name]}" for name in inspect.signature(component).parameters
    )
    if keys:
        # argparse prints the flags last, and the keys fill several screens.
        keys = f"{_MAIN_FLAGS}\n\nThe keys, each given as key=value, with their defaults, are\n\n{keys}"
    component.__doc__ = "\n\n".join(filter(None, [inspect.getdoc(component), keys, f"Args:\n{arguments}"]))
    # TorchX would split a dict's text itself, and crash on A=x=1. It hands a str over as it was typed.
    component.__annotations__ |= {"env": str | None, "metadata": str | None}


def _script_app(arguments: dict[str, Any]) -> specs.AppDef:
    with refusing():
        return fitted(torchrun_app(**arguments))


def pipeline_train(
    *overrides: str,
    config: str | None = None,
    model: str | None = None,
    data: str | None = None,
    out: str | None = None,
    j: str = "1x2",
    image: str = torchx.IMAGE,
    name: str = "/",
    h: str | None = None,
    cpu: int = 2,
    gpu: int = 0,
    memMB: int = 8192,
    env: dict[str, str] | None = None,
    metadata: dict[str, str] | None = None,
    max_retries: int = 0,
    mounts: list[str] | None = None,
    debug: bool = False,
    rdzv_port: int = 0,
    rdzv_backend: str = "c10d",
    rdzv_conf: str | None = None,
    tee: int = 0,
) -> specs.AppDef:
    """Fine-tunes a Hugging Face model as a pipeline, and exports it to OUT/model.

    For example, with LoRA on two ranks. With no config, model or data, it runs a small demo.

      torchx run components.py:pipeline_train -j 1x2 --model HuggingFaceTB/SmolLM2-135M-Instruct \\
          --data chats.jsonl --out runs/first model.lora.rank=16 train.lr=2e-4
    """
    with refusing():
        return pipeline_app("train", pipeline_train, locals())


def pipeline_infer(
    *overrides: str,
    config: str | None = None,
    model: str | None = None,
    data: str | None = None,
    out: str | None = None,
    j: str = "1x2",
    image: str = torchx.IMAGE,
    name: str = "/",
    h: str | None = None,
    cpu: int = 2,
    gpu: int = 0,
    memMB: int = 8192,
    env: dict[str, str] | None = None,
    metadata: dict[str, str] | None = None,
    max_retries: int = 0,
    mounts: list[str] | None = None,
    debug: bool = False,
    rdzv_port: int = 0,
    rdzv_backend: str = "c10d",
    rdzv_conf: str | None = None,
    tee: int = 0,
) -> specs.AppDef:
    """Scores, embeds, classifies or generates for each row, as a pipeline, into OUT/results.jsonl.

    For example, with the result of a fine-tune.

      torchx run components.py:pipeline_infer -j 1x2 --model runs/first/model \\
          --data chats.jsonl --out runs/replies infer.task=generate
    """
    with refusing():
        return pipeline_app("infer", pipeline_infer, locals())


def spmd(
    *args: str,
    script: str | None = None,
    m: str | None = None,
    j: str = "1x1",
    image: str = torchx.IMAGE,
    name: str = "/",
    h: str | None = None,
    cpu: int = 2,
    gpu: int = 0,
    memMB: int = 1024,
    env: dict[str, str] | None = None,
    metadata: dict[str, str] | None = None,
    max_retries: int = 0,
    mounts: list[str] | None = None,
    debug: bool = False,
    rdzv_port: int = 0,
    rdzv_backend: str = "c10d",
    rdzv_conf: str | None = None,
    tee: int = 3,
) -> specs.AppDef:
    """Runs one copy of a Python program on each rank, under torchrun.

    For example, `spmd -h gpu.large -j 2 --script train.py -- --lr 0.1` uses every GPU of two hosts.
    """
    return _script_app(locals())


def ddp(
    *args: str,
    script: str | None = None,
    m: str | None = None,
    j: str = "1x2",
    image: str = torchx.IMAGE,
    name: str = "/",
    h: str | None = None,
    cpu: int = 2,
    gpu: int = 0,
    memMB: int = 1024,
    env: dict[str, str] | None = None,
    metadata: dict[str, str] | None = None,
    max_retries: int = 0,
    mounts: list[str] | None = None,
    debug: bool = False,
    rdzv_port: int = 0,
    rdzv_backend: str = "c10d",
    rdzv_conf: str | None = None,
    tee: int = 3,
) -> specs.AppDef:
    """Runs a data-parallel Python program under torchrun, on two ranks unless -j says otherwise.

    For example, `ddp -j 1:4x8 --script train.py` runs on one to four nodes of eight ranks.
    """
    return _script_app(locals())


def sh(
    *args: str,
    entrypoint: str | None = None,
    num_replicas: int = 1,
    image: str = torchx.IMAGE,
    name: str = "/",
    h: str | None = None,
    cpu: int = 1,
    gpu: int = 0,
    memMB: int = 1024,
    env: dict[str, str] | None = None,
    metadata: dict[str, str] | None = None,
    max_retries: int = 0,
    mounts: list[str] | None = None,
    debug: bool = False,
) -> specs.AppDef:
    """Runs a command, with its arguments unchanged.

    For pipes or variables, ask for a shell with `sh -- bash -c 'echo $HOME | wc -c'`.
    """
    with refusing():
        if not args and entrypoint is None:
            raise JobError("sh was given no command. Name one, as in `sh -- echo hello`.")
        if num_replicas < 1:
            raise JobError(f"--num_replicas is {num_replicas}. Ask for 1 or more.")
        check_mounts(mounts)
        names = StructuredNameArgument.parse_from(name, m="sh")
        env = read_pairs("--env", env) | {
            "TORCHX_TRACKING_EXPERIMENT_NAME": names.experiment_name,
            "TORCHX_TRACKING_RUN_NAME": names.run_name,
            **(dist._TORCH_DEBUG_FLAGS if debug else {}),
        }
        with torchx_checks():
            app = utils.sh(
                *args,
                image=image,
                num_replicas=num_replicas,
                cpu=cpu,
                gpu=gpu,
                memMB=memMB,
                h=h,
                env={key: literal(value) for key, value in env.items()},
                max_retries=max_retries,
                mounts=mounts,
                entrypoint=entrypoint,
            )
        role = app.roles[0]
        # TorchX quotes an entrypoint's arguments for a shell, although no shell reads them.
        role.args = [literal(arg) for arg in (role.args if entrypoint is None else args)]
        app.name, app.metadata = names.run_name, read_pairs("--metadata", metadata)
        return fitted(app)


_describe(pipeline_train, key_help("train"))
_describe(pipeline_infer, key_help("infer"))
_describe(spmd)
_describe(ddp)
_describe(sh)
