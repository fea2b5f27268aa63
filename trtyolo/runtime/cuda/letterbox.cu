// Letterboxes a batch of BGR or YUV frames, one thread an output pixel, byte-equal to OpenCV's INTER_LINEAR.
// For a classifier it scales them with antialiasing and takes their middle, byte-equal to Pillow's BILINEAR.
// Of a YUV frame, just the pixels that are blended become BGR first, each with its nearest chroma.
//
// Everything that depends on a frame is read from its Source, which staging.py writes, so one captured
// launch serves every frame size. The arithmetic is all integer, so no compiler can round it differently.
// The file is also valid C, which is how the tests run it without a GPU.

#ifndef KERNEL
#define KERNEL extern "C" __global__
#endif

// The two source rows (or columns) that one output row (or column) blends, weighted in 2048ths.
// Both weights are zero in the padding.
// If the very first weight is negative, the frame is antialiased. It then has three Taps, each with its rows first and
// its columns second: the source's size, the resized size, and the crop's offset. The first one's second weight says
// whether to filter down before across, and the last one's weights whether to flip.
typedef struct {
    int first, second;
    short first_weight, second_weight;
} Tap;

// Where a YUV frame's chroma lies, and its matrix in 65536ths.
typedef struct {
    long long u, v;              // bytes from the first luma sample to the first of each
    long long pitch, step;       // as in Source
    int row_shift, column_shift; // from a Tap's index to its chroma's
    int black, luma_gain;        // the gain is zero for a BGR frame
    int u_blue, u_green, v_green, v_red;
} Chroma;

// Followed in memory by a Tap for each output row, then one for each output column.
typedef struct {
    const unsigned char* first; // the blue, or the luma, of the top left pixel
    long long pitch;            // bytes from a row to the next
    long long pixel_step;       // bytes for each step of a column's Tap: usually a pixel
    long long channel_step;     // bytes from blue to green: -1 for a frame that is stored as RGB
    Chroma chroma;
} Source;

typedef struct {
    unsigned char bgr[3];
} Pixel;

__device__ static unsigned char rounded(int fixed) {
    return (unsigned char)(fixed < 0 ? 0 : fixed > 255 << 16 ? 255 : (fixed + (1 << 15)) >> 16);
}

__device__ static Pixel pixel_at(const Source* source, int row, int column) {
    const unsigned char* at = source->first + row * source->pitch + column * source->pixel_step;
    const Chroma* c = &source->chroma;
    if (!c->luma_gain) {
        const Pixel stored = {{at[0], at[source->channel_step], at[2 * source->channel_step]}};
        return stored;
    }
    const long long offset = (row >> c->row_shift) * c->pitch + (column >> c->column_shift) * c->step;
    const int u = source->first[c->u + offset] - 128, v = source->first[c->v + offset] - 128;
    const int y = (*at - c->black) * c->luma_gain;
    const int blue = y + u * c->u_blue, green = y + u * c->u_green + v * c->v_green, red = y + v * c->v_red;
    const Pixel converted = {{rounded(blue), rounded(green), rounded(red)}};
    return converted;
}

// Along one axis, the source pixels under the triangle that Pillow centres on an output pixel.
typedef struct {
    long long centre, reach, step; // in steps of 1 / (2 * resized) of a source pixel, which makes each a whole number
    long long total;               // of the triangle's heights at those pixels
    int start, stop;
} Filter;

#define FILTER_BITS 22

__device__ static long long filter_height(const Filter* filter, int at) {
    const long long offset = at * filter->step + filter->step / 2 - filter->centre;
    return filter->reach - (offset < 0 ? -offset : offset);
}

__device__ static Filter filter_at(int position, int source, int resized) {
    Filter filter = {(2LL * position + 1) * source, 2LL * (source > resized ? source : resized), 2LL * resized, 0, 0, 0};
    const long long start = (filter.centre - filter.reach + resized) / filter.step;
    const long long stop = (filter.centre + filter.reach + resized) / filter.step;
    filter.start = start < 0 ? 0 : (int)start;
    filter.stop = stop > source ? source : (int)stop;
    for (int at = filter.start; at < filter.stop; at++) filter.total += filter_height(&filter, at);
    return filter;
}

__device__ static int filter_weight(const Filter* filter, int at) {
    return (int)(((filter_height(filter, at) << (FILTER_BITS + 1)) + filter->total) / (2 * filter->total));
}

// Pillow filters along one axis, rounds to bytes, and then filters along the other.
__device__ static Pixel antialiased(const Source* source, int y, int x) {
    const Tap* taps = (const Tap*)(source + 1);
    const Tap size = taps[0], resized = taps[1], crop = taps[2];
    const Filter down = filter_at(y + crop.first, size.first, resized.first);
    const Filter across = filter_at(x + crop.second, size.second, resized.second);
    const int down_first = size.second_weight, half = 1 << (FILTER_BITS - 1);
    const Filter inner = down_first ? down : across, outer = down_first ? across : down;
    int sums[3] = {half, half, half};
    for (int line = outer.start; line < outer.stop; line++) {
        int along[3] = {half, half, half};
        for (int at = inner.start; at < inner.stop; at++) {
            const int row = down_first ? at : line, column = down_first ? line : at;
            const Pixel pixel = pixel_at(source, crop.first_weight ? size.first - 1 - row : row,
                                         crop.second_weight ? size.second - 1 - column : column);
            const int weight = filter_weight(&inner, at);
            for (int channel = 0; channel < 3; channel++) along[channel] += pixel.bgr[channel] * weight;
        }
        const int weight = filter_weight(&outer, line);
        for (int channel = 0; channel < 3; channel++) sums[channel] += (along[channel] >> FILTER_BITS) * weight;
    }
    Pixel pixel;
    for (int channel = 0; channel < 3; channel++) pixel.bgr[channel] = (unsigned char)(sums[channel] >> FILTER_BITS);
    return pixel;
}

__device__ static Pixel sample(const Source* source, int height, int y, int x, int pad) {
    const Tap* taps = (const Tap*)(source + 1);
    if (taps->first_weight < 0) return antialiased(source, y, x);
    const Tap row = taps[y], column = taps[height + x];
    Pixel pixel = {{(unsigned char)pad, (unsigned char)pad, (unsigned char)pad}};
    if (!(row.first_weight | row.second_weight) || !(column.first_weight | column.second_weight)) return pixel;
    const Pixel a = pixel_at(source, row.first, column.first), b = pixel_at(source, row.first, column.second);
    const Pixel c = pixel_at(source, row.second, column.first), d = pixel_at(source, row.second, column.second);
    for (int channel = 0; channel < 3; channel++) {
        const int upper = a.bgr[channel] * column.first_weight + b.bgr[channel] * column.second_weight;
        const int lower = c.bgr[channel] * column.first_weight + d.bgr[channel] * column.second_weight;
        // OpenCV drops low bits at these three places; an exact blend is one level off in many pixels.
        const int value = (((upper >> 4) * row.first_weight >> 16) + ((lower >> 4) * row.second_weight >> 16) + 2) >> 2;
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
