"""anomalib's PatchCore with its defaults, on otx's backbone and input size; prints the test image AUROC: DATA"""

import sys

from anomalib.data import Folder
from anomalib.engine import Engine
from anomalib.models import Patchcore

if __name__ == "__main__":
    folders = {"normal_dir": "train/good", "normal_test_dir": "test/good", "abnormal_dir": "test/pitting"}
    # It needs validation for its threshold. The AUROC does not depend on that, and this set is as large as otx's.
    data = Folder("parts", root=sys.argv[1], **folders, val_split_mode="same_as_test", num_workers=0)
    model, engine = Patchcore("resnet18.a1_in1k", visualizer=False), Engine(logger=False)
    engine.fit(model, datamodule=data)
    print(engine.test(model, datamodule=data)[0]["image_AUROC"])
