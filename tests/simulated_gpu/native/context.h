/* Driver initialisation, device visibility and primary contexts.
 *
 * An "ordinal" numbers the devices that CUDA_VISIBLE_DEVICES shows to this process. A "physical"
 * device is an index on the machine, as NVML uses.
 */
#pragma once

#include "machine.h"

int initialize_driver(void);
int require_initialized_driver(void);
void disown_driver_after_fork(void);
/* This process's directory in the ledger. */
int holder_directory(void);
/* A checkpointed process has no place in the ledger. It returns with each device at `moves`. */
void leave_ledger(void);
void rejoin_ledger(const int moves[MAX_DEVICES]);

int check_ordinal(int ordinal);
int physical_device(int ordinal);
/* -1 if the device is hidden from this process. */
int ordinal_of(int physical);

int require_context(void);
int bind_default_context(void);
/* The device of this thread's context, or zero without one. */
int active_ordinal(void);
void *primary_context(int ordinal);
