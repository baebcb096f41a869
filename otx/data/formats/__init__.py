"""One reader for each dataset format. To add one, write a module with a `Format` and list it here."""

from otx.data.formats import class_folders, coco, datumaro, dota, mask_folders, mvtec

# The first that recognises a folder wins, so formats that little evidence satisfies come last.
FORMATS = (
    datumaro.FORMAT,
    coco.FORMAT,
    dota.FORMAT,
    mask_folders.FORMAT,
    mvtec.FORMAT,
    class_folders.FORMAT,
)
