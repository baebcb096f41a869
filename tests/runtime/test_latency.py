import otx
from otx.runtime.latency import measure_latency, time_in_turns


def test_calls_take_turns_and_their_first_are_not_counted():
    order = []
    times = time_in_turns([lambda turn, name=name: order.append((name, turn)) for name in "ab"], 60, most_turns=9)
    assert order == [(name, turn) for turn in range(9) for name in "ab"]
    assert [len(own) for own in times] == [7, 7]


def test_a_pipeline_is_timed_on_its_graphs_one_item_at_a_time(colour_export):
    model, batches = otx.load(colour_export), []

    def graph(inputs):
        batches.append(len(inputs["image"]))
        return model.graphs()["model"](inputs)

    assert measure_latency(model.pipeline, {"model": graph}, seconds=0) > 0
    assert batches == [1] * 7
