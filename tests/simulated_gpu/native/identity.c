#include "identity.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int innermost_pid(int pid)
{
    char text[256];
    snprintf(text, sizeof text, "/proc/%d/status", pid);
    FILE *status = fopen(text, "re");
    if (!status)
        return 0;
    int inner = 0;
    while (!inner && fgets(text, sizeof text, status))
        if (strncmp(text, "NSpid:\t", 7) == 0)
            inner = atoi(strrchr(text, '\t'));
    fclose(status);
    return inner;
}

uint64_t process_identity(int pid)
{
    char path[64] = "/proc/self/ns/pid";
    if (pid)
        snprintf(path, sizeof path, "/proc/%d/ns/pid", pid);
    struct stat namespace;
    int inner = pid ? innermost_pid(pid) : getpid();
    return inner && stat(path, &namespace) == 0 ? (uint64_t)namespace.st_ino << 32 | inner : 0;
}

int pid_of(uint64_t identity)
{
    if (identity >> 32 == process_identity(0) >> 32)
        return (uint32_t)identity;
    int pid = 0;
    DIR *processes = opendir("/proc");
    for (struct dirent *entry; !pid && (entry = readdir(processes));)
        if (atoi(entry->d_name) && process_identity(atoi(entry->d_name)) == identity)
            pid = atoi(entry->d_name);
    closedir(processes);
    return pid;
}
