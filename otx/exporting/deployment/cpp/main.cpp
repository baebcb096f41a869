// Runs an end-to-end model on images, and prints a tab-separated line for each answer.
#include <algorithm>
#include <iomanip>
#include <iostream>
#include <map>
#include <openvino/openvino.hpp>
#include <sstream>

#include "image.h"

using Names = std::vector<std::string>;

Names label_names(const ov::Model& model) {
    if (!model.has_rt_info("end_to_end")) throw std::runtime_error("Export the model with --end-to-end.");
    std::istringstream lines(model.get_rt_info<std::string>("labels"));
    Names names;
    for (std::string name; std::getline(lines, name);) names.push_back(name);
    return names;
}

void print(const std::string& file, std::map<std::string, ov::Tensor>& answer, const Names& names) {
    if (answer.count("novelty") && *answer["novelty"].data<float>() > 0.5f)
        std::cerr << file << "\tunfamiliar\t" << *answer["novelty"].data<float>() << '\n';
    if (answer.count("anomaly_score")) {  // above 0.5 is anomalous, as in "anomaly_map"
        std::cout << file << "\tanomaly_score\t" << *answer["anomaly_score"].data<float>() << '\n';
    } else if (answer.count("mask")) {  // the pixels of each class
        const ov::Tensor& mask = answer["mask"];
        const bool has_bytes = mask.get_element_type() == ov::element::u8;
        std::vector<size_t> areas(names.size());
        for (size_t n = 0; n < mask.get_size(); ++n)
            ++areas[has_bytes ? mask.data<uint8_t>()[n] : mask.data<int32_t>()[n]];
        for (size_t n = 0; n < names.size(); ++n) std::cout << file << '\t' << names[n] << '\t' << areas[n] << '\n';
    }
    for (size_t n = 0; answer.count("labels") && n < answer["labels"].get_size(); ++n) {
        std::cout << file << '\t' << names[answer["labels"].data<int64_t>()[n]];
        std::cout << '\t' << answer["scores"].data<float>()[n];
        for (size_t side = 0; answer.count("boxes") && side < 4; ++side)  // x1, y1, x2, y2
            std::cout << '\t' << answer["boxes"].data<float>()[4 * n + side];
        if (answer.count("masks")) {  // the object's pixels
            const size_t size = answer["masks"].get_size() / answer["labels"].get_size();
            const uint8_t* mask = answer["masks"].data<uint8_t>() + n * size;
            std::cout << '\t' << std::count(mask, mask + size, 1);
        }
        if (answer.count("keypoints")) {  // x, y and the score of each
            const size_t size = answer["keypoints"].get_size() / answer["labels"].get_size();
            for (size_t at = n * size; at < (n + 1) * size; ++at)
                std::cout << '\t' << answer["keypoints"].data<float>()[at];
        }
        std::cout << '\n';
    }
}

int main(int count, char** values) try {
    Names words(values + 1, values + count);
    std::string device = "CPU";
    if (auto flag = std::find(words.begin(), words.end(), "--device"); words.end() - flag > 1) {
        device = flag[1];
        words.erase(flag, flag + 2);
    }
    if (words.size() < 2) throw std::runtime_error("Usage: predict MODEL.xml IMAGE... [--device NAME]");

    ov::Core core;
    const auto model = core.read_model(words[0]);
    const Names names = label_names(*model);
    // Left alone, OpenVINO picks 16 bits where it can, which is too few for coordinates.
    // Only a device that is present can be told so: a build for ARM has no GPU plugin.
    for (const std::string& name : device == "CPU" ? Names{device} : core.get_available_devices())
        if (const std::string kind = name.substr(0, 3); kind == "CPU" || kind == "GPU")
            core.set_property(kind, ov::hint::inference_precision(ov::element::f32));
    ov::InferRequest request;
    try {
        request = core.compile_model(model, device).create_infer_request();
    } catch (const ov::Exception& error) {
        std::string present;
        for (const std::string& name : core.get_available_devices()) present += name + ", ";
        throw std::runtime_error("Cannot run on " + device + ". This machine has " + present + "AUTO.\n" + error.what());
    }

    std::cout << std::fixed << std::setprecision(4);
    for (auto file = words.begin() + 1; file != words.end(); ++file) {
        Image image = read_image(*file);
        request.set_tensor("image", ov::Tensor(ov::element::u8, {image.height, image.width, 3}, image.rgb.data()));
        request.infer();
        std::map<std::string, ov::Tensor> answer;
        for (const auto& port : model->outputs()) answer[port.get_any_name()] = request.get_tensor(port.get_any_name());
        print(*file, answer, names);
    }
} catch (const std::exception& error) {
    std::cerr << "predict: error: " << error.what() << '\n';
    return 2;
}
