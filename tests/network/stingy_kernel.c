/* Preloaded into one job, makes the kernel look as many do, with no machine-wide setting changed:
 * socket buffers stop at the usual default of net.core.rmem_max, and there is no memfd_create. */
#include <errno.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static const int CAP = 212992;

int setsockopt(int socket, int level, int name, const void *value, socklen_t length) {
    int is_buffer = level == SOL_SOCKET && (name == SO_RCVBUF || name == SO_SNDBUF);
    if (is_buffer && *(const int *)value > CAP) {
        value = &CAP;
    }
    return (int)syscall(SYS_setsockopt, socket, level, name, value, length);
}

int memfd_create(const char *name, unsigned int flags) {
    (void)name;
    (void)flags;
    errno = ENOSYS;
    return -1;
}
