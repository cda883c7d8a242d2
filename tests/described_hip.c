/* libamdhip64 for tests/described.py. DESCRIBED_GPUS has a line for each GPU:
   address serial gfx is_integrated. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct gpu { char address[16], serial[17], gfx[32]; int is_integrated; } gpus[16];
static int count;

/* A list ends at its first entry that names no GPU, and an empty one hides all: clr's
   rocdevice.cpp (Device::init) and flags.cpp (Flag::init), and ROCr's amd_filter_device.h. */
static void filter(const char *mask) {
  struct gpu kept[16];
  int size = 0;
  if (!mask) return;
  for (char *entry = strtok(strdup(mask), ","); entry; entry = strtok(NULL, ",")) {
    int found = -1;
    for (int i = 0; i < count; i++) {
      char number[16], uuid[32];
      sprintf(number, "%d", i);
      sprintf(uuid, "GPU-%.16s", gpus[i].serial);
      if (!strcmp(entry, number) || !strcmp(entry, uuid)) found = i;
    }
    if (found < 0) break;
    kept[size++] = gpus[found];
  }
  memcpy(gpus, kept, sizeof kept);
  count = size;
}

int hipGetDeviceCount(int *result) {
  FILE *file = fopen(getenv("DESCRIBED_GPUS"), "r");
  for (struct gpu *it = gpus; file; it++, count++)
    if (fscanf(file, "%s %s %s %d", it->address, it->serial, it->gfx, &it->is_integrated) < 4) break;
  filter(getenv("ROCR_VISIBLE_DEVICES"));
  filter(getenv("HIP_VISIBLE_DEVICES") ?: getenv("CUDA_VISIBLE_DEVICES"));
  return (*result = count) ? 0 : 100; /* hipErrorNoDevice */
}

/* The offsets are those of hipDeviceProp_tR0600 in hip_runtime_api.h. */
int hipGetDevicePropertiesR0600(char *properties, int index) {
  sprintf(properties, "AMD %s", gpus[index].gfx);
  memcpy(properties + 256, gpus[index].serial, 16);
  memcpy(properties + 396, &gpus[index].is_integrated, sizeof(int));
  sprintf(properties + 1160, "%s:sramecc+:xnack-", gpus[index].gfx);
  return 0;
}

int hipDeviceGetPCIBusId(char *address, int size, int index) {
  return !strncpy(address, gpus[index].address, size);
}
