/* What the simulation reports of its devices. */
#pragma once

#include "machine.h"

#define PCI_BUS_FORMAT "0000:%02X:00.0"

enum { DRIVER_CUDA_VERSION = 13000, FIRST_PCI_BUS = 0x10, MIG_INSTANCE_ID = 1 };

const struct card *this_card(void);
