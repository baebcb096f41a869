"""One reader for each dataset format. To add one, write a module with a `Format` and list it here."""

from otx.data.formats import (
    cityscapes,
    class_folders,
    coco,
    cvat,
    datumaro,
    dota,
    labelme,
    mask_folders,
    mvtec,
    roboflow,
    voc,
    yolo,
)

# The first that recognises a folder wins, so formats that little evidence satisfies come last.
FORMATS = (
    datumaro.FORMAT,
    coco.FORMAT,
    cvat.FORMAT,
    cityscapes.FORMAT,
    dota.FORMAT,
    labelme.FORMAT,
    voc.FORMAT,
    yolo.FORMAT,
    *roboflow.FORMATS,
    mask_folders.FORMAT,
    mvtec.FORMAT,
    class_folders.FORMAT,
)
