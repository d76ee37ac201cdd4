package hook

import "golang.org/x/sys/unix"

// callNumbers is in the order of the program's variable "numbers".
var callNumbers = [...]int32{
	-1, -1, unix.SYS_FSTAT, unix.SYS_NEWFSTATAT, unix.SYS_STATX, unix.SYS_GETDENTS64, unix.SYS_LSEEK,
	unix.SYS_READ, unix.SYS_PREAD64, unix.SYS_CLOCK_GETTIME, unix.SYS_GETRUSAGE, unix.SYS_TIMES,
}
