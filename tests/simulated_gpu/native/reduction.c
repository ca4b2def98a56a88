#include "reduction.h"

#include <stdint.h>

union float_bits {
    float value;
    uint32_t bits;
};

static float from_bfloat16(uint16_t bits)
{
    return (union float_bits){.bits = (uint32_t)bits << 16}.value;
}

/* Rounds to the nearest, and a tie to even. */
static uint16_t to_bfloat16(float value)
{
    uint32_t bits = (union float_bits){value}.bits;
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#define REDUCER(name, type, load, store)                                                      \
    static void name(enum reduction reduction, void *totals, const void *terms, size_t count) \
    {                                                                                         \
        for (size_t i = 0; i < count; i++) {                                                  \
            __auto_type a = load(((type *)totals)[i]);                                        \
            __auto_type b = load(((const type *)terms)[i]);                                   \
            if (reduction == SUM)                                                             \
                a += b;                                                                       \
            else if (reduction == PRODUCT)                                                    \
                a *= b;                                                                       \
            else if (reduction == MAXIMUM ? b > a : b < a)                                    \
                a = b;                                                                        \
            ((type *)totals)[i] = store(a);                                                   \
        }                                                                                     \
    }
#define PLAIN_REDUCER(type) REDUCER(reduce_##type, type, (type), (type))

PLAIN_REDUCER(int8_t)
PLAIN_REDUCER(uint8_t)
PLAIN_REDUCER(int32_t)
PLAIN_REDUCER(uint32_t)
PLAIN_REDUCER(int64_t)
PLAIN_REDUCER(uint64_t)
PLAIN_REDUCER(_Float16)
PLAIN_REDUCER(float)
PLAIN_REDUCER(double)
REDUCER(reduce_bfloat16, uint16_t, from_bfloat16, to_bfloat16)

const struct element_type *find_element_type(unsigned number)
{
    static const struct element_type TYPES[] = {
        {1, reduce_int8_t},   {1, reduce_uint8_t},  {4, reduce_int32_t},  {4, reduce_uint32_t},
        {8, reduce_int64_t},  {8, reduce_uint64_t}, {2, reduce__Float16}, {4, reduce_float},
        {8, reduce_double},   {2, reduce_bfloat16}, {1, NULL},            {1, NULL},
    };
    return number < sizeof TYPES / sizeof *TYPES ? &TYPES[number] : NULL;
}
