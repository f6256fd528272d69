"""The `samegrad` command. Each subcommand imports what it needs, so that `--help` does not load torch."""

import argparse
import json
import os
import signal
import sys
from pathlib import Path


def main(argv: list[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    options = _parser().parse_args(_attach_reference(words))
    try:
        return int(options.run(options))
    except (ValueError, OSError, RuntimeError) as error:
        print(f"samegrad {options.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _attach_reference(words: list[str]) -> list[str]:
    """argparse would take the value in `--reference --fast` for an option. After the script, nothing is ours."""
    index = 1
    while words[:1] == ["check"] and index < len(words) - 1 and words[index].startswith("--"):
        if words[index] == "--reference":
            words[index : index + 2] = [f"--reference={words[index + 1]}"]
        index += 1 if words[index] == "--json" or "=" in words[index] else 2
    return words


def _sizes(text: str) -> list[int]:
    try:
        return [int(each) for each in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number, or several as in 2,3, not {text!r}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("samegrad", description="Does a distributed step give one process's gradient?")
    commands = parser.add_subparsers(dest="command", required=True)

    check = commands.add_parser(
        "check",
        allow_abbrev=False,
        help="run a torchrun script on 1 rank and on several, and compare the gradients",
        epilog="Exit status: 0 if the gradients agree, 1 if they differ, 2 if they could not be compared.",
    )
    check.set_defaults(run=_check)
    check.add_argument("--nproc", type=_sizes, default=[3], metavar="N[,N]", help="world sizes to try (default: 3)")
    check.add_argument("--reference", metavar="ARGS", help="the script's arguments for the 1-rank run")
    check.add_argument("--steps", type=int, default=1, metavar="N", help="optimizer steps to compare (default: 1)")
    check.add_argument("--timeout", type=float, metavar="SECONDS", help="for each run (default: 600, or 30 idle)")
    check.add_argument("--tolerance", type=float, help="relative error allowed (default: by the precision used)")
    check.add_argument("--json", action="store_true", help="print one JSON object")
    check.add_argument("--html", type=Path, metavar="FILE", help="also write a page with the plots")
    check.add_argument("script")
    check.add_argument("args", nargs=argparse.REMAINDER, help="for the script; {24/world} becomes that quotient")

    serve = commands.add_parser("serve", help="serve a model with the teaching engine, on loopback")
    serve.set_defaults(run=_serve)
    serve.add_argument("model", help="a Hugging Face name, or a folder")
    serve.add_argument("--port", type=int, default=30000, help="0 picks a free one (default: 30000)")
    serve.add_argument("--tp", type=int, default=1, help="tensor-parallel ranks (default: 1)")
    serve.add_argument("--dtype", default="auto", choices=["auto", "bfloat16", "float16", "float32", "float64"])
    serve.add_argument("--exit-with-stdin", action="store_true", help=argparse.SUPPRESS)

    for name, run, text in (("lessons", _lessons, "copy the lessons"), ("lab", _lab, "copy them, and open JupyterLab")):
        command = commands.add_parser(name, help=f"{text}; files that exist are kept")
        command.set_defaults(run=run)
        command.add_argument("directory", nargs="?", type=Path, default=Path("samegrad-lessons"))
    command.add_argument("jupyter", nargs=argparse.REMAINDER, help="options for JupyterLab, after the directory")

    doctor = commands.add_parser("doctor", help="check that this machine can run the lessons")
    doctor.set_defaults(run=_doctor)
    doctor.add_argument("--download", action="store_true", help="fetch the lessons' models (about 650 MB)")
    return parser


def _check(options: argparse.Namespace) -> int:
    from samegrad.check.run import check_script

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the scratch folder goes too
    settings = {name: getattr(options, name) for name in ("nproc", "reference", "steps", "timeout", "tolerance")}
    try:
        if options.html and (options.html.is_dir() or not options.html.parent.is_dir()):
            raise ValueError(f"--html needs a file name in a folder that exists, not {options.html}.")
        if options.html and options.html.exists() and options.html.suffix not in (".html", ".htm"):
            raise ValueError(f"--html would overwrite {options.html}. It takes the page's name: --html report.html")
        report = check_script(options.script, options.args, **settings)
    except ValueError as error:
        if not options.json:
            raise
        finding: dict[str, object] = {
            "kind": "setup",
            "parameters": [],
            "ranks": [],
            "factor": None,
            "message": str(error),
        }
        runs = [{"world_size": size, "ok": False, "findings": [finding]} for size in options.nproc]
        print(json.dumps({"ok": False, "runs": runs}))
        return 2
    print(json.dumps(report.to_dict()) if options.json else report)
    if options.html:
        report.save_html(options.html)
    return report.exit_status


def _serve(options: argparse.Namespace) -> int:
    from samegrad.serving.server import serve

    serve(options.model, options.port, options.tp, options.dtype, options.exit_with_stdin)


def _lessons(options: argparse.Namespace) -> int:
    from samegrad.classroom.lessons import copy_lessons

    for name, outcome in copy_lessons(options.directory).items():
        print(f"{options.directory / name}: {outcome}", flush=True)
    return 0


def _lab(options: argparse.Namespace) -> int:
    _lessons(options)
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"  # the kernel's Python
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", str(options.directory), *options.jupyter])


def _doctor(options: argparse.Namespace) -> int:
    from samegrad.classroom.doctor import examine

    return 0 if examine(options.download) else 1
