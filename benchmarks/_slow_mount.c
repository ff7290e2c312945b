/* A read-only FUSE view of the folder $SOURCE, in which each open waits $DELAY_MS. */

#define FUSE_USE_VERSION 312
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <stdlib.h>
#include <unistd.h>

static int source, delay_ms;

static const char *inside(const char *path) { return path[1] ? path + 1 : "."; }

static int get_status(const char *path, struct stat *status, struct fuse_file_info *file) {
    return fstatat(source, inside(path), status, 0) ? -errno : 0;
}

static int list(const char *path, void *names, fuse_fill_dir_t add, off_t offset,
                struct fuse_file_info *file, enum fuse_readdir_flags flags) {
    DIR *folder = fdopendir(openat(source, inside(path), O_RDONLY));
    if (!folder) return -errno;
    for (struct dirent *entry; (entry = readdir(folder));) add(names, entry->d_name, NULL, 0, 0);
    return closedir(folder);
}

static int open_slowly(const char *path, struct fuse_file_info *file) {
    usleep(1000 * delay_ms);
    int descriptor = openat(source, inside(path), O_RDONLY);
    file->fh = descriptor;
    return descriptor < 0 ? -errno : 0;
}

static int read_part(const char *path, char *data, size_t size, off_t offset,
                     struct fuse_file_info *file) {
    ssize_t count = pread(file->fh, data, size, offset);
    return count < 0 ? -errno : count;
}

static int release(const char *path, struct fuse_file_info *file) { return close(file->fh); }

int main(int count, char **arguments) {
    source = open(getenv("SOURCE"), O_RDONLY);
    delay_ms = atoi(getenv("DELAY_MS"));
    struct fuse_operations operations = {
        .getattr = get_status, .readdir = list, .open = open_slowly, .read = read_part,
        .release = release,
    };
    return fuse_main(count, arguments, &operations, NULL);
}
