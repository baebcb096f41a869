// JPEG and PNG files as RGB bytes. A program with a camera, or with OpenCV, needs none of this.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>
// jpeglib.h needs <cstdio> before it.
#include <jpeglib.h>
#include <png.h>

using Bytes = std::vector<uint8_t>;

struct Image {
    size_t height, width;
    Bytes rgb;
};

inline Image blank_image(size_t height, size_t width) {
    if (height * width > 150'000'000) throw std::runtime_error("it has more than 150 megapixels");
    return {height, width, Bytes(height * width * 3)};
}

// Cameras store a photo as the sensor saw it, with a number from 1 to 8 that says how to turn it.
inline size_t exif_orientation(const jpeg_marker_struct* marker) {
    while (marker && (marker->data_length < 14 || std::memcmp(marker->data, "Exif", 4))) marker = marker->next;
    if (!marker) return 1;
    const Bytes tiff(marker->data + 6, marker->data + marker->data_length);
    const auto number = [&](size_t start, size_t length) {
        size_t value = 0;
        for (size_t n = 0; n < length && start + length <= tiff.size(); ++n)
            value = value << 8 | tiff[start + (tiff[0] == 'I' ? length - 1 - n : n)];
        return value;
    };
    for (size_t table = number(4, 4), n = 0; n < number(table, 2); ++n)
        if (number(table + 2 + 12 * n, 2) == 0x0112) return number(table + 10 + 12 * n, 2);
    return 1;
}

inline Image upright(Image stored, size_t orientation) {
    if (orientation < 2 || orientation > 8) return stored;
    const bool swap = orientation >= 5, flip_rows = orientation % 4 == 3 || orientation % 4 == 0;
    const bool flip_columns = orientation % 4 == 2 || orientation % 4 == 3;
    Image image = swap ? blank_image(stored.width, stored.height) : blank_image(stored.height, stored.width);
    for (size_t y = 0; y < image.height; ++y)
        for (size_t x = 0; x < image.width; ++x) {
            const size_t row = flip_rows ? image.height - 1 - y : y, column = flip_columns ? image.width - 1 - x : x;
            const size_t source = swap ? column * stored.width + row : row * stored.width + column;
            std::copy_n(&stored.rgb[3 * source], 3, &image.rgb[3 * (y * image.width + x)]);
        }
    return image;
}

inline Image decode_jpeg(const Bytes& content) {
    jpeg_decompress_struct jpeg;
    jpeg_error_mgr errors;
    jpeg.err = jpeg_std_error(&errors);
    errors.error_exit = [](j_common_ptr failed) {
        char cause[JMSG_LENGTH_MAX];
        failed->err->format_message(failed, cause);
        jpeg_destroy(failed);
        throw std::runtime_error(cause);
    };
    jpeg_create_decompress(&jpeg);
    jpeg_mem_src(&jpeg, content.data(), content.size());
    jpeg_save_markers(&jpeg, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&jpeg, TRUE);
    const size_t orientation = exif_orientation(jpeg.marker_list);
    Image image = blank_image(jpeg.image_height, jpeg.image_width);
    jpeg.out_color_space = JCS_RGB;
    jpeg_start_decompress(&jpeg);
    while (jpeg.output_scanline < image.height) {
        uint8_t* row = &image.rgb[jpeg.output_scanline * image.width * 3];
        jpeg_read_scanlines(&jpeg, &row, 1);
    }
    jpeg_destroy_decompress(&jpeg);
    if (errors.num_warnings) throw std::runtime_error("it is damaged or cut short");
    return upright(std::move(image), orientation);
}

// A drawing has few inks. If they are like the colour of its transparent canvas, dropping alpha would erase it.
inline void put_drawing_on_paper(Bytes& rgba) {
    size_t clearest = 0, solid = 0, lost = 0, common = 0, total = 0;
    for (size_t n = 0; n < rgba.size(); n += 4) {
        if (rgba[n + 3] < rgba[clearest + 3]) clearest = n;
        solid = std::max<size_t>(solid, rgba[n + 3]);
    }
    const Bytes canvas(&rgba[clearest], &rgba[clearest] + 4);
    std::vector<size_t> drawn, counts;
    for (size_t n = 0; n < rgba.size(); n += 4)
        if (2u * rgba[n + 3] > canvas[3] + solid) drawn.push_back(n);
    std::map<Bytes, size_t> inks;
    for (size_t n = 0; n < drawn.size(); n += 1 + drawn.size() / 4096, ++total)
        ++inks[Bytes(&rgba[drawn[n]], &rgba[drawn[n]] + 3)];
    for (const auto& [ink, count] : inks) {
        counts.push_back(count);
        lost += count * std::equal(ink.begin(), ink.end(), canvas.begin(), [](int a, int b) { return std::abs(a - b) < 64; });
    }
    std::sort(counts.rbegin(), counts.rend());
    for (size_t n = 0; n < std::min<size_t>(8, counts.size()); ++n) common += counts[n];
    if (!total || 10 * common < 9 * total || 10 * lost < total) return;
    const int paper = canvas[0] + canvas[1] + canvas[2] < 383 ? 255 : 0;
    for (size_t n = 0; n < rgba.size(); ++n)
        if (const int alpha = rgba[n | 3]; n % 4 < 3) rgba[n] = (rgba[n] * alpha + paper * (255 - alpha) + 127) / 255;
}

inline Image decode_png(const Bytes& content) {
    png_image png{nullptr, PNG_IMAGE_VERSION};
    if (!png_image_begin_read_from_memory(&png, content.data(), content.size())) throw std::runtime_error(png.message);
    if (png.format & PNG_FORMAT_FLAG_LINEAR) throw std::runtime_error("it has 16 bits");
    Image image = blank_image(png.height, png.width);
    png.format = PNG_FORMAT_RGBA;  // for RGB, libpng would blend the colours with a background
    Bytes rgba(PNG_IMAGE_SIZE(png));
    if (!png_image_finish_read(&png, nullptr, rgba.data(), 0, nullptr)) throw std::runtime_error(png.message);
    put_drawing_on_paper(rgba);
    for (size_t n = 0; n < image.height * image.width; ++n) std::copy_n(&rgba[4 * n], 3, &image.rgb[3 * n]);
    return image;
}

inline Image read_image(const std::string& path) try {
    std::ifstream file(path, std::ios::binary);
    const Bytes content{std::istreambuf_iterator<char>(file), {}};
    if (content.empty()) throw std::runtime_error("it is missing or empty");
    return content[0] == 0x89 ? decode_png(content) : decode_jpeg(content);
} catch (const std::exception& error) {
    throw std::runtime_error("Cannot read " + path + ": " + error.what() + ". Give an 8-bit JPEG or PNG file.");
}
