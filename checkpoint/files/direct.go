package files

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

// writingCalls are the system calls that can be in the midst of a direct write. Linux AIO and io_uring
// can be so outside any call, and a pod that uses them is refused.
var writingCalls = []int{
	unix.SYS_WRITE, unix.SYS_WRITEV, unix.SYS_PWRITE64, unix.SYS_PWRITEV, unix.SYS_PWRITEV2,
	unix.SYS_SENDFILE, unix.SYS_SPLICE, unix.SYS_COPY_FILE_RANGE,
}

// DirectWrites lists the files in which one of the processes may have a write under O_DIRECT going on.
// Such a write sets the times when it begins, and no reader waits for its end.
func DirectWrites(pids []int) []FileID {
	var writing []FileID
	for _, pid := range pids {
		if open := openForDirectWrites(pid); len(open) > 0 && mayBeWriting(pid) {
			writing = append(writing, open...)
		}
	}
	return writing
}

func openForDirectWrites(pid int) (open []FileID) {
	for _, file := range proc.DirectFiles(pid) {
		var stat unix.Stat_t
		if file.Writable && unix.Stat(file.Link, &stat) == nil {
			open = append(open, FileID{Device: stat.Dev, Inode: stat.Ino})
		}
	}
	return open
}

// mayBeWriting is false once each thread has been seen asleep in something else, or has ended.
func mayBeWriting(pid int) bool {
	const looks = 5
	unsure, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/syscall", pid))
	for range looks {
		unsure = slices.DeleteFunc(unsure, func(path string) bool {
			state, err := os.ReadFile(path)
			if err != nil {
				return raced(err)
			}
			first, _, _ := strings.Cut(string(state), " ")
			call, err := strconv.Atoi(first) // It is "running" if the kernel cannot tell.
			return err == nil && !slices.Contains(writingCalls, call)
		})
		if len(unsure) == 0 {
			return false
		}
		time.Sleep(time.Millisecond)
	}
	return true
}
