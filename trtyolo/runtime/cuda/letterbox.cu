// Letterboxes a batch of BGR frames, one thread an output pixel, byte-equal to OpenCV's INTER_LINEAR.
//
// Everything that depends on a frame is read from its Source, which staging.py writes, so one captured
// launch serves every frame size. The arithmetic is all integer, so no compiler can round it differently.
// The file is also valid C, which is how the tests run it without a GPU.

#ifndef KERNEL
#define KERNEL extern "C" __global__
#endif

// The two source rows (or columns) that one output row (or column) blends, weighted in 2048ths.
// Both weights are zero in the padding.
typedef struct {
    int first, second;
    short first_weight, second_weight;
} Tap;

// Followed in memory by a Tap for each output row, then one for each output column.
typedef struct {
    const unsigned char* blue;  // of the top left pixel
    long long pitch;            // bytes from a row to the next
    long long pixel_step;       // bytes for each step of a column's Tap: usually a pixel
    long long channel_step;     // bytes from blue to green: -1 for a frame that is stored as RGB
} Source;

typedef struct {
    unsigned char bgr[3];
} Pixel;

__device__ static int across(const unsigned char* row, long long step, Tap column) {
    return row[step * column.first] * column.first_weight + row[step * column.second] * column.second_weight;
}

__device__ static Pixel sample(const Source* source, int height, int y, int x, int pad) {
    const Tap* taps = (const Tap*)(source + 1);
    const Tap row = taps[y], column = taps[height + x];
    const int inside = (row.first_weight | row.second_weight) && (column.first_weight | column.second_weight);
    Pixel pixel;
    for (int channel = 0; channel < 3; channel++) {
        int value = pad;
        if (inside) {
            const unsigned char* plane = source->blue + channel * source->channel_step;
            const int upper = across(plane + row.first * source->pitch, source->pixel_step, column);
            const int lower = across(plane + row.second * source->pitch, source->pixel_step, column);
            // OpenCV drops low bits at these three places; an exact blend is one level off in many pixels.
            value = (((upper >> 4) * row.first_weight >> 16) + ((lower >> 4) * row.second_weight >> 16) + 2) >> 2;
        }
        pixel.bgr[channel] = (unsigned char)value;
    }
    return pixel;
}

// Writes uint8 [B, H, W, 3] BGR if `item_bytes` is 1, or else float16 or float32 [B, 3, H, W], as BGR or as RGB.
// A float is looked up in `levels`, [3, 256] of the output's type, which holds the model's own normalization.
KERNEL void letterbox(const char* sources, void* out, const void* levels, int source_bytes, int height, int width,
                      int pad, int item_bytes, int rgb) {
    const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= width || y >= height) return;
    const long long image = blockIdx.z, area = (long long)height * width, at = (long long)y * width + x;
    const Pixel pixel = sample((const Source*)(sources + image * source_bytes), height, y, x, pad);
    if (item_bytes == 1) {
        ((Pixel*)out)[image * area + at] = pixel;
        return;
    }
    for (int channel = 0; channel < 3; channel++) {
        const int level = 256 * channel + pixel.bgr[rgb ? 2 - channel : channel];
        const long long index = (image * 3 + channel) * area + at;
        if (item_bytes == 2) ((unsigned short*)out)[index] = ((const unsigned short*)levels)[level];
        else ((float*)out)[index] = ((const float*)levels)[level];
    }
}
