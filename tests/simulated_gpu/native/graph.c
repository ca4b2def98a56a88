/* A graph is a list of work with the addresses it had at capture, run again at each launch. */
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>

#include "call.h"
#include "stream.h"

struct node {
    work_function run;
    void *arguments;
};

/* An executable graph is another reference to the same object. */
struct CUgraph_st {
    unsigned long long id;
    int references;
    size_t node_count;
    struct node *nodes;
};

unsigned long long graph_id(CUgraph graph)
{
    return graph->id;
}

void record_work(CUgraph graph, work_function run, const void *arguments, size_t size)
{
    graph->nodes = reallocarray(graph->nodes, graph->node_count + 1, sizeof(struct node));
    void *copy = size ? memcpy(malloc(size), arguments, size) : NULL;
    graph->nodes[graph->node_count++] = (struct node){run, copy};
}

static int release_graph(CUgraph graph)
{
    if (--graph->references > 0)
        return 0;
    for (size_t i = 0; i < graph->node_count; i++)
        free(graph->nodes[i].arguments);
    free(graph->nodes);
    free(graph);
    return 0;
}

static int replay(const void *arguments)
{
    const struct CUgraph_st *graph = *(const CUgraph *)arguments;
    for (size_t i = 0; i < graph->node_count; i++)
        if (graph->nodes[i].run)
            TRY(graph->nodes[i].run(graph->nodes[i].arguments));
    return 0;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode)
{
    ENTER(NEEDS_CONTEXT);
    static unsigned long long last_id;
    CUgraph graph = malloc(sizeof *graph);
    *graph = (struct CUgraph_st){.id = ++last_id, .references = 1};
    int error = begin_capture(stream, graph);
    if (error)
        release_graph(graph);
    return error;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph)
{
    ENTER(NEEDS_CONTEXT);
    *graph = capture_of(stream);
    if (!*graph)
        return refuse(CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
    end_capture(*graph);
    return 0;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status)
{
    ENTER(NEEDS_CONTEXT);
    *status = capture_of(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return 0;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *dependency_count)
{
    ENTER(NEEDS_CONTEXT);
    CUgraph capture = capture_of(stream);
    *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    if (id)
        *id = capture ? capture->id : 0;
    if (graph)
        *graph = capture;
    if (dependencies)
        *dependencies = NULL;
    if (edges)
        *edges = NULL;
    if (dependency_count)
        *dependency_count = 0;
    return 0;
}

/* Only counting is simulated: torch uses it to warn about empty graphs. */
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count)
{
    ENTER(NEEDS_CONTEXT);
    *count = nodes ? 0 : graph->node_count;
    return 0;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long)
{
    ENTER(NEEDS_CONTEXT);
    graph->references++;
    *executable = (cudaGraphExec_t)graph;
    return 0;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream)
{
    ENTER(NEEDS_CONTEXT);
    CUgraph graph = (CUgraph)executable;
    if (capture_of(stream))
        return refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "cannot launch during graph capture");
    return submit(stream, replay, &graph, sizeof graph);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph)
{
    ENTER(NEEDS_INIT);
    return release_graph(graph);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable)
{
    ENTER(NEEDS_INIT);
    return release_graph((CUgraph)executable);
}
