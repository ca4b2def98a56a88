/* Streams, events and graphs.
 *
 * Work runs at once, in the call that launches it, unless its stream is capturing. The simulation
 * still tracks which work the host has waited for, to refuse an unmap that could race with it.
 */
#pragma once

#include <cuda.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef int (*work_function)(const void *arguments);

/* Runs the work, or records it with a copy of its arguments. NULL is work without effects. */
int submit(CUstream stream, work_function run, const void *arguments, size_t size);

int synchronize_stream(CUstream stream);
int synchronize_device(int ordinal);
/* Launches are numbered from one, across all streams. */
uint64_t latest_launch(void);
bool has_unsynchronized_work(int ordinal, uint64_t after_launch);

/* The graph that the stream is capturing into, or NULL. */
CUgraph capture_of(CUstream stream);
int begin_capture(CUstream stream, CUgraph graph);
void end_capture(CUgraph graph);

unsigned long long graph_id(CUgraph graph);
void record_work(CUgraph graph, work_function run, const void *arguments, size_t size);
