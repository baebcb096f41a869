"""Class folders in getitune's own format, as it cannot read them: SOURCE TARGET"""

import sys
from pathlib import Path

import polars
from datumaro.experimental import Dataset, LazyImage, Sample, categories, export_import, fields
from PIL import Image

SUBSETS = {"train": fields.Subset.TRAINING, "val": fields.Subset.VALIDATION, "test": fields.Subset.TESTING}


class Photo(Sample):
    image: LazyImage = fields.image_path_field()
    info: fields.ImageInfo = fields.image_info_field()
    label: int = fields.label_field(polars.UInt16())
    subset: fields.Subset = fields.subset_field()


files = sorted(Path(sys.argv[1]).resolve().glob("*/*/*.jpg"))
names = tuple(sorted({file.parent.name for file in files}))
dataset = Dataset(Photo, categories={"label": categories.LabelCategories(labels=names)})
for file in files:
    with Image.open(file) as image:
        size = fields.ImageInfo(width=image.width, height=image.height)
    dataset.append(
        Photo(image=LazyImage(file), info=size, label=names.index(file.parent.name), subset=SUBSETS[file.parts[-3]])
    )
export_import.export_dataset(dataset, sys.argv[2])
