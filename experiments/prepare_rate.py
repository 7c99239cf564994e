import runpy

if __name__ == "__main__":
    runpy.run_module("benchmarks.prepare_rate", run_name="__main__", alter_sys=True)
