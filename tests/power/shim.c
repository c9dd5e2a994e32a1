/* Preloaded in place of fsync and fdatasync. It copies what each call would make durable, and can cut the power.
 *
 * POWER_DISK      the folder that stands for the disk; calls on anything else do nothing
 * POWER_SYNCED    where the copies go, each under its file's identity; a folder's copy lists its names
 * POWER_SWITCH    a file that holds the number of moments until the cut; each call has one before it and one after
 * POWER_IGNORED   if set, calls on files whose names end so keep nothing
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { IDENTITY_BYTES = 2 * MAX_HANDLE_SZ + 1, BUFFER_BYTES = 1 << 18 };

/* A copy that failed in silence would look like a fault of Jalon's. */
static void require(int is_true, const char *what) {
    if (!is_true) {
        perror(what);
        abort();
    }
}

/* Inode numbers are reused, so a file is known by its handle, which has the generation, or else by its birth time. */
static int identify_at(int folder, const char *name, char *identity) {
    union {
        struct file_handle handle;
        char room[sizeof(struct file_handle) + MAX_HANDLE_SZ];
    } found = {.handle.handle_bytes = MAX_HANDLE_SZ};
    struct statx status;
    int mount, flags = *name ? 0 : AT_EMPTY_PATH;

    if (name_to_handle_at(folder, name, &found.handle, &mount, flags) == 0) {
        for (unsigned at = 0; at < found.handle.handle_bytes; at++)
            sprintf(identity + 2 * at, "%02x", found.handle.f_handle[at]);
        return 0;
    }
    if (statx(folder, name, flags, STATX_INO | STATX_BTIME, &status) != 0)
        return -1;
    sprintf(identity, "%llu-%lld-%u", status.stx_ino, status.stx_btime.tv_sec, status.stx_btime.tv_nsec);
    return 0;
}

/* Called from Python. */
int identify(const char *path, char *identity) { return identify_at(AT_FDCWD, path, identity); }

static void list_names(const char *link, int out) {
    char identity[IDENTITY_BYTES];
    DIR *folder = opendir(link);

    require(folder != NULL, link);
    for (struct dirent *entry; (entry = readdir(folder));) {
        const char *name = entry->d_name;
        if (strcmp(name, ".") && strcmp(name, "..") && identify_at(dirfd(folder), name, identity) == 0)
            dprintf(out, "%s %s %s\n", entry->d_type == DT_DIR ? "folder" : "file", identity, name);
    }
    closedir(folder);
}

static void copy_bytes(int descriptor, const char *link, int out) {
    /* SQLite's files are never opened again: closing one would drop the process's POSIX locks on it. */
    int in = (fcntl(descriptor, F_GETFL) & O_ACCMODE) == O_WRONLY ? open(link, O_RDONLY | O_CLOEXEC) : descriptor;
    char *buffer = malloc(BUFFER_BYTES);
    ssize_t count;

    for (off_t at = 0; (count = pread(in, buffer, BUFFER_BYTES, at)) > 0; at += count)
        require(write(out, buffer, count) == count, "write");
    require(count == 0, link);
    free(buffer);
    if (in != descriptor)
        close(in);
}

/* By way of a draft, since the process may be killed at any point. */
static void keep(int descriptor, const char *link) {
    char identity[IDENTITY_BYTES];
    struct stat status;
    int synced = open(getenv("POWER_SYNCED"), O_DIRECTORY | O_CLOEXEC);
    int out = openat(synced, "draft", O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);

    require(out >= 0 && fstat(descriptor, &status) == 0 && identify_at(descriptor, "", identity) == 0, link);
    if (S_ISDIR(status.st_mode))
        list_names(link, out);
    else
        copy_bytes(descriptor, link, out);
    close(out);
    require(renameat(synced, "draft", synced, identity) == 0, "rename");
    close(synced);
}

static int is_ignored(const char *path) {
    const char *ending = getenv("POWER_IGNORED");
    return ending && strlen(path) >= strlen(ending) && !strcmp(path + strlen(path) - strlen(ending), ending);
}

int fsync(int descriptor) {
    char link[64], path[PATH_MAX] = "";
    const char *disk = getenv("POWER_DISK");
    int64_t moments;

    sprintf(link, "/proc/self/fd/%d", descriptor);
    if (!disk || readlink(link, path, sizeof path - 1) < 0 || strncmp(path, disk, strlen(disk)))
        return 0;

    /* The lock makes the calls of all processes take turns. */
    int power = open(getenv("POWER_SWITCH"), O_RDWR | O_CLOEXEC);
    require(power >= 0, "switch");
    while (flock(power, LOCK_EX) != 0) {}
    require(pread(power, &moments, sizeof moments, 0) == sizeof moments, "switch");
    moments -= 2;
    require(pwrite(power, &moments, sizeof moments, 0) == sizeof moments, "switch");
    if (moments >= 0 && !is_ignored(path))
        keep(descriptor, link);
    if (moments <= 0)
        kill(getpid(), SIGKILL);
    /* Not left to `close`, since a child forked meanwhile would keep the lock. */
    flock(power, LOCK_UN);
    close(power);
    return 0;
}

int fdatasync(int descriptor) { return fsync(descriptor); }
