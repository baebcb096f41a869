"""One reader for each dataset format. To add one, write a module with a `Format` and list it here.

Common formats have readers and writers of their own. Datumaro drops COCO's category 0, reads only UTF-8, writes masks
as crowds, and mixes the subsets' images.
"""

from otx.data.formats import (
    bridge,
    class_folders,
    coco,
    cvat,
    datumaro,
    label_studio,
    labelme,
    mask_folders,
    mvtec,
    tables,
    videos,
    voc,
    yolo,
)

# The first format that recognises a folder wins, so the least specific ones come last.
FORMATS = (
    datumaro.FORMAT,
    label_studio.FORMAT,
    coco.FORMAT,
    cvat.FORMAT,
    videos.CVAT_FRAMES,
    videos.AVA,
    videos.KINETICS,
    mask_folders.CITYSCAPES,
    yolo.DOTA,
    labelme.FORMAT,
    voc.FORMAT,
    yolo.FORMAT,
    mask_folders.ROBOFLOW,
    *bridge.FORMATS,
    tables.VERDICTS,
    mvtec.FORMAT,
    mask_folders.BY_NAME,
    *tables.FORMATS,
    mask_folders.BY_CONTENT,
    class_folders.FORMAT,
    videos.CLASS_FOLDERS,
)
