import sys

from harness.scriptable_engine.command import parse


def main():
    args = parse(sys.argv[1:])
    # Each process imports only its own part, since tests start hundreds of them.
    if args.worker:
        from harness.scriptable_engine.worker import run
    elif args.node_rank and not args.every_api:
        from harness.scriptable_engine.further_node import run
    else:
        from harness.scriptable_engine.server import run
    run(args)


if __name__ == "__main__":
    main()
