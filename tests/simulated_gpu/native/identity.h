/* Names for processes that mean the same in every PID namespace.
 *
 * A process cannot learn its pid outside its namespace, and clones of one snapshot have the same
 * pid inside theirs. So an identity is the namespace's inode number above the pid in it.
 */
#pragma once

#include <stdint.h>

/* `pid` is as the caller sees it, with zero for the caller. Zero if there is no such process. */
uint64_t process_identity(int pid);
/* The reverse. Zero if the caller cannot see the process. */
int pid_of(uint64_t identity);
