"""Label tables, rows of numbers, and what labelling tools mean by their flags."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otx.api.entities.task_type import TaskType
from otx.data.documents import row_fields
from otx.data.labels import build_schema
from otx.data.loading import check_data, load_test_data
from tests.data.builders import coco, kinds, objects, quick, summary, tree, write

TWO = "CLASSIFICATION train 2: a 1, b 1"


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("image_id,label\n0.jpg,a\n1.jpg,b", TWO),
        ("id,breed\n0,a\n1,b", TWO),
        ("0.jpg,a\n1.jpg,b", TWO),
        ("Labels of 3 May\n\nFile Name;Class;Note\n0.jpg;a;\n1.jpg;b;blurred", TWO),
        ("\timage\tlabel\n0\tC:\\old\\0.jpg\ta\n1\tC:\\old\\1.jpg\tb", TWO),
        ("image,class_id,class_name\n0.jpg,7,a\n1.jpg,3,b", TWO),
        ("# of May\nlabel,image\n#8,0.jpg\n# a remark\n# 9,1.jpg", "CLASSIFICATION train 2: # 9 1, #8 1"),
        ('image,label,note\n0.jpg,a,"two\nlines"\n1.jpg,b,', TWO),
        ('image,labels\n0.jpg,"[""men\'s""]"\n1.jpg,[\'a\']', "CLASSIFICATION train 2: a 1, men's 1"),
        ("image,a,b\n0.jpg,1,0\n1.jpg,0,1", TWO),
        ("image,label\n0.jpg,hex bolt\n1.jpg,bolt", "CLASSIFICATION train 2: bolt 1, hex bolt 1"),
        ("image,tags\n0.jpg,a b\n1.jpg,a", "CLASSIFICATION train 2: a 2, b 1"),
        ("image,labels\n0.jpg,\"['a', 'b']\"\n1.jpg,['a']", "CLASSIFICATION train 2: a 2, b 1"),
        ("image,label\n0.jpg,a\n0.jpg,b\n1.jpg,a", "CLASSIFICATION train 2: a 2, b 1"),
        ("file,a,b,split\n0.jpg,1,1,Train\n1.jpg,1,1,valid", "CLASSIFICATION train 1: a 1, b 1; val 1: a 1, b 1"),
    ],
)
def test_labels(tmp_path, rows, expected):
    data = check_data(tree(tmp_path, "images/{}.jpg", labels_csv=rows))
    assert (summary(data), data.problems) == (expected, [])


@pytest.mark.parametrize(
    "rows",
    [
        "image,label,xmin,ymin,xmax,ymax\n0.jpg,a,15,4,21,10",
        "filename,width,height,class,x1,y1,x2,y2\n0.jpg,30,20,a,15,4,21,10",
        "image,label,x,y,width,height\n0.jpg,a,15,4,6,6",
        "image,label,x_center,y_center,w,h\n0.jpg,a,0.6,0.35,0.2,0.3",
        'image_id,class,bbox\n0,a,"[15, 4, 6, 6]"',
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\na,15,4,6,6,0.jpg,30,20",
        "image,Class Index,xmin,ymin,xmax,ymax\n0.jpg,a,15,4,21,10",
        "image;label;xmin;ymin;xmax;ymax\n0.jpg;a;15,000;4,000;21,000;10,000",
        "0.jpg,15,4,21,10,a\n1.jpg,,,,,",
    ],
)
def test_boxes(tmp_path, rows):
    data = check_data(tree(tmp_path, "{}.jpg", boxes_csv=rows))
    assert (summary(data), objects(data)) == ("DETECTION train 2: a 1", [("a", 15, 4, 21, 10)])


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ('image,bbox\n0.jpg,"[1, 2, 10, 12]"', "could be meant in several ways"),
        ("image,x,y,w,h\n0.jpg,0.5,0.5,0.2,0.2", "could be meant in several ways"),
        ("image,xmin,ymin,xmax,ymax\n0.jpg,1,2,n/a,12", "Line 2 cannot be read: 'n/a' is not a number"),
        ('image,xmin,ymin,xmax,ymax\n0.jpg,1,2,"1,205",12', "'1,205' could be a fraction or over a thousand"),
        ('image,xmin,ymin,xmax,ymax\n0.jpg,1.5,2,"1,205",12', "'1,205' could be a fraction or over a thousand"),
        ('image,xmin,ymin,xmax,ymax\n0.jpg,1.5,2.0,"1,205.5",9.0', "'1,205.5' could be a fraction or over a"),
        ("image;xmin;ymin;xmax;ymax\n0.jpg;1.100;2;1.205;12", "'1.100' could be a fraction or over a thousand"),
        ("image,xmin,ymin,xmax,ymax\n0.jpg,1,2,3", "Line 2 cannot be read: its box does not have four numbers"),
        ('image,label\n0.jpg,"a\n1.jpg,b', "a quote on line 2 is not closed"),
        ("image,label,split\n0.jpg,a,train\n1.jpg,b,tset", "the column 'split' names the subset 'tset'"),
        ("image,label,split\n0.jpg,a,train\n1.jpg,b,", "the column 'split' names the subset ''"),
        ("image,label,true_label\n0.jpg,a,a\n1.jpg,a,b", "both 'label' and 'true_label'"),
        ('image,label\n0.jpg,a\n1.jpg,"{""x"": 1}"', "'label' holds JSON"),
        ('annotation_id,image,label\n1,0.jpg,"[{""points"": []}]"', "needs the JSON export"),
        ("annotation_id,image,choice\n1,0.jpg,a\n2,0.jpg,b", "0.jpg is annotated twice"),
        ("image,label\n0.jpg,a\n1.jpg,b\n2.jpg,a", "The image '2.jpg' is missing"),
    ],
)
def test_faulty_tables(tmp_path, rows, words):
    [problem] = [each for each in check_data(tree(tmp_path, "{}.jpg", a_csv=rows)).problems if each.severity == "error"]
    assert (problem.file, words in problem.message) == ("a.csv", True)


@pytest.mark.parametrize(
    ("column", "cells", "expected"),
    [
        ("split", "train dev test", "train val test"),
        ("phase", "Train holdout test", "train val test"),
        ("anything", "train holdout valid", "train test val"),
        ("is_valid", "False True 0", "train val train"),
        ("is_training", "1 0 1", "train test train"),
        ("dataset", "web lab web", "train train train"),
    ],
)
def test_the_subset_of_each_row(tmp_path, column, cells, expected):
    rows = [f"{name}.jpg,1,{cell}" for name, cell in zip(("0", "1", "x0"), cells.split(), strict=True)]
    data = check_data(tree(tmp_path, "{}.jpg", "x{}.jpg", a_csv="\n".join([f"image,label,{column}", *rows])))
    subsets = {item.name: subset for subset, items in data.subsets.items() for item in items}
    assert [subsets[name] for name in sorted(subsets)] == expected.split()


def test_predictions_are_never_the_labels(tmp_path):
    data = check_data(tree(tmp_path, "{}.jpg", a_csv="image,predicted_label,true_label\n0.jpg,b,a\n1.jpg,b,b"))
    assert (summary(data), kinds(data)) == (TWO, {"unused annotation": 1})


def test_edge_impulses_list_of_files(tmp_path):
    rows = ("training/0.jpg", "training", "a"), ("training/1.jpg", "training", "b"), ("testing/0.jpg", "testing", "a")
    files = [{"path": path, "category": own, "label": {"type": "label", "label": label}} for path, own, label in rows]
    data = check_data(tree(tmp_path, "training/{}.jpg", "testing/{}.jpg", info_labels={"version": 1, "files": files}))
    assert summary(data) == f"{TWO}; test 1: a 1"


def test_the_classes_of_boxes_are_found_under_any_header(tmp_path):
    rows = "image,animal,xmin,ymin,xmax,ymax\n0.jpg,cat,1,1,9,9\n1.jpg,dog,1,1,9,9"
    assert check_data(tree(tmp_path, "{}.jpg", a_csv=rows)).counts("train") == {"cat": 1, "dog": 1}


def test_a_table_gives_the_verdicts_of_an_anomaly_task(tmp_path):
    data = check_data(
        tree(tmp_path, "train/{}.jpg", train_csv="id,label\n0,OK\n1,dent"), TaskType.ANOMALY_CLASSIFICATION
    )
    assert data.counts("train") == {"Normal": 1, "Anomalous": 1}


@quick
@given(
    st.lists(st.decimals(-99, 99, places=3), min_size=5, max_size=9),
    st.sampled_from(
        [
            (" ", "."),
            ("\t", "."),
            (",", "."),
            (", ", "."),
            (";", "."),
            ("|", "."),
            ("\xa0", "."),
            (" ", ","),
            (";", ","),
            ("\t", ","),
        ]
    ),
)
def test_rows_of_numbers_read_alike(numbers, signs):
    separator, point = signs
    assert row_fields(separator.join(str(number).replace(".", point) for number in numbers)) == list(map(str, numbers))


@pytest.mark.parametrize("row", ["0,0.3,0.3,0.2,0.2", "0;0,3;0,3;0,2;0,2", "0\t0.3\t0.3\t0.2\t0.2"])
def test_yolo_with_other_separators(tmp_path, row):
    data = check_data(tree(tmp_path, "{}.jpg", **{"0_txt": row, "classes_txt": "a"}))
    assert objects(data) == [("a", 6, 4, 12, 8)]


def test_difficult_objects_of_dota_do_not_count(tmp_path):
    rows = "1,1,9,1,9,5,1,5,small car,0\n11 1 19 1 19 5 11 5 small car 1"
    assert check_data(tree(tmp_path, "images/{}.jpg", **{"labelTxt/0_txt": rows})).counts("train") == {"small car": 1}


def test_cvats_rotation_in_voc(tmp_path):
    turned = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    box = "<bndbox><xmin>6</xmin><ymin>9</ymin><xmax>14</xmax><ymax>11</ymax></bndbox>"
    tree(tmp_path, "{}.jpg", **{"0_xml": f"<annotation><object><name>a</name>{box}{turned}</object></annotation>"})
    assert objects(check_data(tmp_path)) == [("a", 9, 6, 11, 14)]


def test_a_real_crowd_stays_one(tmp_path):
    crowd = {"iscrowd": 1, "segmentation": {"counts": [40, 60, 500], "size": [20, 30]}}
    coco(tmp_path, [crowd, {"segmentation": [[9, 9, 19, 9, 19, 19]]}])
    data = check_data(tmp_path)
    assert (summary(data), kinds(data)) == ("INSTANCE_SEGMENTATION train 1: cat 1", {"crowd region": 1})


def test_names_in_other_unicode_forms_are_one_class_and_fit_a_stored_model(tmp_path):
    rows = "image,label\n0.jpg,A\u202fb\u200b\n1.jpg,\uff21 b"
    assert check_data(tree(tmp_path, "{}.jpg", labels_csv=rows)).counts("train") == {"A b": 2}
    stored = build_schema(TaskType.CLASSIFICATION, ["A\xa0b", "c"], {}, {})
    assert load_test_data(tmp_path, TaskType.CLASSIFICATION, stored).counts("test") == {"A\xa0b": 2, "c": 0}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        ('{"images": [{"id": 1,', "it is not valid JSON at line 1, column 22"),
        ('{"images": [], "categories": null}', "a value is missing, or is not of the kind that the format has there"),
        ('{"images": []}', "it lacks 'categories'"),
    ],
)
def test_causes_are_in_terms_of_the_file(tmp_path, content, cause):
    write(coco(tmp_path, []), content)
    assert [each.message for each in check_data(tmp_path).problems] == [
        f"The file cannot be read: {cause}. Correct or export it again."
    ]
