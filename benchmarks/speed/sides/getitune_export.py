"""Quantizes an export with getitune, or prints its accuracy: optimize|test MODEL DATA OUTPUT"""

import sys

from getitune.engine import create_engine

if __name__ == "__main__":
    method, model, data, output = sys.argv[1:]
    engine = create_engine(model=model, data=data, work_dir=output)
    for subset in ("train", "val", "test"):  # as in its training, where 0 workers are the quicker on few cores
        getattr(engine.datamodule, f"{subset}_subset").num_workers = 0
    result = getattr(engine, method)()
    print(float(next(value for name, value in result.items() if "accuracy" in name)) if method == "test" else result)
