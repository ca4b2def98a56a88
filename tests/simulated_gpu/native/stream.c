#include "stream.h"

#include <cuda_runtime_api.h>
#include <stdlib.h>

#include "call.h"
#include "context.h"

enum { MAX_STREAMS = 512 };

/* A vector clock: how many launches of each stream are known to come before some point. */
struct clock {
    uint32_t launches[MAX_STREAMS];
};

struct CUstream_st {
    bool in_use;
    int ordinal;
    CUgraph capture;
    uint64_t latest_launch;
    struct clock clock;
};

struct CUevent_st {
    unsigned long long capture_id;
    struct clock clock;
};

/* The first MAX_DEVICES are the devices' default streams. */
static struct CUstream_st streams[MAX_STREAMS];
static int stream_count = MAX_DEVICES;
static struct clock awaited_by_host;
static uint64_t launch_count;

static CUstream resolve(CUstream stream)
{
    if (stream && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD)
        return stream;
    stream = &streams[active_ordinal()];
    stream->ordinal = active_ordinal();
    return stream;
}

static void advance(struct clock *clock, const struct clock *to)
{
    for (int i = 0; i < stream_count; i++)
        if (clock->launches[i] < to->launches[i])
            clock->launches[i] = to->launches[i];
}

int submit(CUstream stream, work_function run, const void *arguments, size_t size)
{
    stream = resolve(stream);
    if (stream->capture) {
        record_work(stream->capture, run, arguments, size);
        return 0;
    }
    stream->clock.launches[stream - streams]++;
    stream->latest_launch = ++launch_count;
    return run ? run(arguments) : 0;
}

int synchronize_stream(CUstream stream)
{
    stream = resolve(stream);
    if (stream->capture)
        return refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "cannot wait during graph capture");
    advance(&awaited_by_host, &stream->clock);
    return 0;
}

int synchronize_device(int ordinal)
{
    for (int i = 0; i < stream_count; i++)
        if (streams[i].ordinal == ordinal)
            TRY(synchronize_stream(&streams[i]));
    return 0;
}

uint64_t latest_launch(void)
{
    return launch_count;
}

bool has_unsynchronized_work(int ordinal, uint64_t after_launch)
{
    for (int i = 0; i < stream_count; i++)
        if (streams[i].ordinal == ordinal && streams[i].latest_launch > after_launch &&
            streams[i].clock.launches[i] > awaited_by_host.launches[i])
            return true;
    return false;
}

CUgraph capture_of(CUstream stream)
{
    return resolve(stream)->capture;
}

int begin_capture(CUstream stream, CUgraph graph)
{
    stream = resolve(stream);
    if (stream->capture || stream < streams + MAX_DEVICES)
        return refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "this stream cannot begin a capture");
    stream->capture = graph;
    return 0;
}

void end_capture(CUgraph graph)
{
    for (int i = 0; i < stream_count; i++)
        if (streams[i].capture == graph)
            streams[i].capture = NULL;
}

static int create_stream(CUstream *stream)
{
    for (int i = MAX_DEVICES; i < MAX_STREAMS; i++) {
        if (streams[i].in_use)
            continue;
        streams[i].in_use = true;
        streams[i].ordinal = active_ordinal();
        if (i == stream_count)
            stream_count++;
        *stream = &streams[i];
        return 0;
    }
    return refuse(CUDA_ERROR_OUT_OF_MEMORY, "too many streams");
}

static int destroy_stream(CUstream stream)
{
    resolve(stream)->in_use = false;
    return 0;
}

static int create_event(CUevent *event)
{
    *event = calloc(1, sizeof **event);
    return 0;
}

static int destroy_event(CUevent event)
{
    free(event);
    return 0;
}

static int record_event(CUevent event, CUstream stream)
{
    stream = resolve(stream);
    event->clock = stream->clock;
    event->capture_id = stream->capture ? graph_id(stream->capture) : 0;
    return 0;
}

/* Waiting for an event of a running capture draws the stream into that capture. */
static int wait_for_event(CUstream stream, CUevent event)
{
    stream = resolve(stream);
    advance(&stream->clock, &event->clock);
    for (int i = 0; event->capture_id && i < stream_count; i++)
        if (streams[i].capture && graph_id(streams[i].capture) == event->capture_id)
            stream->capture = streams[i].capture;
    return 0;
}

static int synchronize_event(CUevent event)
{
    advance(&awaited_by_host, &event->clock);
    return 0;
}

/* Defines the driver's and the runtime's name for one operation. A query always finds the work
 * finished, so it counts as waiting for it. */
#define BOTH_APIS(driver_name, runtime_name, parameters, operation) \
    CUresult driver_name parameters                                 \
    {                                                               \
        ENTER(NEEDS_CONTEXT);                                       \
        return operation;                                           \
    }                                                               \
    cudaError_t runtime_name parameters                             \
    {                                                               \
        ENTER(NEEDS_CONTEXT);                                       \
        return operation;                                           \
    }

BOTH_APIS(cuCtxSynchronize, cudaDeviceSynchronize, (void), synchronize_device(active_ordinal()))
BOTH_APIS(cuStreamCreate, cudaStreamCreateWithFlags, (CUstream *stream, unsigned),
          create_stream(stream))
BOTH_APIS(cuStreamCreateWithPriority, cudaStreamCreateWithPriority,
          (CUstream *stream, unsigned, int), create_stream(stream))
BOTH_APIS(cuStreamDestroy, cudaStreamDestroy, (CUstream stream), destroy_stream(stream))
BOTH_APIS(cuStreamSynchronize, cudaStreamSynchronize, (CUstream stream), synchronize_stream(stream))
BOTH_APIS(cuStreamQuery, cudaStreamQuery, (CUstream stream), synchronize_stream(stream))
BOTH_APIS(cuStreamWaitEvent, cudaStreamWaitEvent, (CUstream stream, CUevent event, unsigned),
          wait_for_event(stream, event))
BOTH_APIS(cuEventCreate, cudaEventCreateWithFlags, (CUevent *event, unsigned), create_event(event))
BOTH_APIS(cuEventDestroy, cudaEventDestroy, (CUevent event), destroy_event(event))
BOTH_APIS(cuEventRecord, cudaEventRecord, (CUevent event, CUstream stream),
          record_event(event, stream))
BOTH_APIS(cuEventRecordWithFlags, cudaEventRecordWithFlags,
          (CUevent event, CUstream stream, unsigned), record_event(event, stream))
BOTH_APIS(cuEventSynchronize, cudaEventSynchronize, (CUevent event), synchronize_event(event))
BOTH_APIS(cuEventQuery, cudaEventQuery, (CUevent event), synchronize_event(event))

CUresult cuCtxSynchronize_v2(CUcontext context)
{
    ENTER(context ? NEEDS_HEALTH : NEEDS_CONTEXT);
    int ordinal;
    TRY(cuCtxGetDevice_v2(&ordinal, context));
    return synchronize_device(ordinal);
}

cudaError_t cudaStreamCreate(cudaStream_t *stream)
{
    ENTER(NEEDS_CONTEXT);
    return create_stream(stream);
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int *priority)
{
    ENTER(NEEDS_CONTEXT);
    *priority = 0;
    return 0;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest)
{
    ENTER(NEEDS_CONTEXT);
    *least = 0;
    *greatest = -1;
    return 0;
}

cudaError_t cudaEventCreate(cudaEvent_t *event)
{
    ENTER(NEEDS_CONTEXT);
    return create_event(event);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t, cudaEvent_t)
{
    ENTER(NEEDS_CONTEXT);
    *milliseconds = 1;
    return 0;
}
