/* The model of device that the simulation reports. */
#pragma once

#define DEVICE_NAME "Simulated GPU"
#define PCI_BUS_FORMAT "0000:%02X:00.0"

enum { COMPUTE_MAJOR = 8, COMPUTE_MINOR = 0, DRIVER_CUDA_VERSION = 13000, FIRST_PCI_BUS = 0x10 };
