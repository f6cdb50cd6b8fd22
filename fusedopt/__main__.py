"""Benchmark a fusedopt optimizer against torch's on this machine, with the parameter shapes of a well-known model."""

import argparse
import ast

import torch

import fusedopt

from .timing.shapes import SHAPE_FACTORIES

HELP_EPILOG = """examples:
  python -m fusedopt --model resnet50 --optimizer RMSprop momentum=0.9 centered=True
  python -m fusedopt --dtype bfloat16 rounding=master max_grad_norm=1.0

For your own model, call fusedopt.compare(model, fusedopt.AdamW, lr=1e-3)."""


def parse_option(text: str) -> tuple[str, object]:
    key, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected an option of the form name=value, got {text!r}")
    try:
        return key, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return key, value  # an unquoted string, such as master or bfloat16


def main(arguments: list[str] | None = None) -> None:
    optimizer_names = [name for name in fusedopt.__all__ if hasattr(getattr(fusedopt, name), "rule")]
    optimizer_names.remove("Optimizer")
    parser = argparse.ArgumentParser(
        "python -m fusedopt",
        description=__doc__,
        epilog=HELP_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_argument, dtype_names = parser.add_argument, ["float32", "bfloat16", "float16", "float64"]
    add_argument("options", nargs="*", type=parse_option, metavar="name=value", help="arguments of the optimizer")
    add_argument(
        "--model", choices=SHAPE_FACTORIES, default="gpt2", help="the source of the shapes (default: %(default)s)"
    )
    add_argument("--optimizer", choices=optimizer_names, default="AdamW", help="(default: %(default)s)")
    add_argument(
        "--dtype",
        choices=dtype_names,
        default="float32",
        help="the dtype of weights and gradients (default: %(default)s)",
    )
    add_argument("--device", help="the device, such as cpu or cuda:1 (default: a GPU if there is one)")
    add_argument(
        "--compiled", action="store_true", help="also time both steps under torch.compile, which can take minutes"
    )
    add_argument("--seconds", type=float, default=10.0, help="the time budget (default: %(default)s)")
    args = parser.parse_intermixed_args(arguments)
    dtype, optimizer_class = getattr(torch, args.dtype), getattr(fusedopt, args.optimizer)
    shapes = SHAPE_FACTORIES[args.model]()
    params = [torch.empty(shape, dtype=dtype, device="meta", requires_grad=True) for shape in shapes]
    compare_options = {"compiled": args.compiled, "seconds": args.seconds, "device": args.device}
    try:
        report = fusedopt.compare(params, optimizer_class, **compare_options | dict(args.options))
    except (TypeError, ValueError, RuntimeError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    print(f"{args.model}: {report}")


if __name__ == "__main__":
    main()
