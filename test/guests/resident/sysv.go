package main

import (
	"fmt"
	"os"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	segmentKey, semaphoreKey, queueKey = 1, 2, 3

	getValue, setValue = 12, 16
)

func call(number uintptr, args ...uintptr) uintptr {
	args = append(args, make([]uintptr, 5)...)
	result, _, errno := unix.Syscall6(number, args[0], args[1], args[2], args[3], args[4], 0)
	equal(fmt.Sprint("the error of system call ", number), errno, 0)
	return result
}

// These are passed to call as numbers, so they must not be on a stack.
var (
	message struct{ kind, number uint64 }
	// queueState is struct msqid64_ds.
	queueState [15]uint64
)

const capacityWord = 11

// ipcColumns returns columns of each row of a table in /proc/sysvipc.
func ipcColumns(kind string, columns ...int) (text string) {
	for line := range strings.Lines(string(get(os.ReadFile("/proc/sysvipc/" + kind)))) {
		for _, column := range columns {
			text += strings.Fields(line)[column] + " "
		}
	}
	return text
}

// sysvOwner has a segment that the guest attaches, one that is removed but attached,
// one that nobody attaches, semaphores, and a small queue with messages.
func sysvOwner() func() {
	create := func(key, size int) int { return get(unix.SysvShmGet(key, size, unix.IPC_CREAT|0o640)) }
	get(unix.SysvShmCtl(create(unix.IPC_PRIVATE, 1), unix.IPC_RMID, nil)) // Leaves a gap among the IDs.
	create(unix.IPC_PRIVATE, 56)
	removedID := create(unix.IPC_PRIVATE, 8<<20)
	removed := words(get(unix.SysvShmAttach(removedID, 0, 0)))
	get(unix.SysvShmCtl(removedID, unix.IPC_RMID, nil))
	fill(removed, 1)
	sharedID := create(segmentKey, 4<<20)
	checkShared := echoed("a segment", words(get(unix.SysvShmAttach(sharedID, 0, 0))))
	await("the guest", func() bool {
		var state unix.SysvShmDesc
		get(unix.SysvShmCtl(sharedID, unix.IPC_STAT, &state))
		return state.Nattch == 3
	})

	semaphores := call(unix.SYS_SEMGET, semaphoreKey, 3, unix.IPC_CREAT|0o600)
	queue := call(unix.SYS_MSGGET, queueKey, unix.IPC_CREAT|0o600)
	call(unix.SYS_MSGCTL, queue, unix.IPC_STAT, uintptr(unsafe.Pointer(&queueState)))
	queueState[capacityWord] = 1000
	call(unix.SYS_MSGCTL, queue, unix.IPC_SET, uintptr(unsafe.Pointer(&queueState)))
	var round uint64
	arm := func() {
		round++
		call(unix.SYS_SEMCTL, semaphores, 2, setValue, uintptr(round))
		for kind := range uint64(3) {
			message.kind, message.number = 3-kind, round
			call(unix.SYS_MSGSND, queue, uintptr(unsafe.Pointer(&message)), 5, unix.IPC_NOWAIT)
		}
	}
	arm()
	describe := func() string {
		call(unix.SYS_MSGCTL, queue, unix.IPC_STAT, uintptr(unsafe.Pointer(&queueState)))
		// Keys, IDs, modes, sizes, and the numbers of attachments and of messages.
		return fmt.Sprint(ipcColumns("shm", 0, 1, 2, 3, 6), ipcColumns("sem", 0, 1, 2, 3), ipcColumns("msg", 0, 1, 2, 3, 4), queueState[capacityWord])
	}
	before := describe()

	return func() {
		equal("the list of objects", describe(), before)
		checkShared()
		equal("the soundness of the removed segment", holds(removed, 1), true)
		equal("the semaphore", call(unix.SYS_SEMCTL, semaphores, 2, getValue), uintptr(round))
		for kind := range uint64(3) {
			call(unix.SYS_MSGRCV, queue, uintptr(unsafe.Pointer(&message)), 8, 0, unix.IPC_NOWAIT)
			equal("a message", [2]uint64{message.kind, message.number}, [2]uint64{3 - kind, round})
		}
		arm()
	}
}

// sysvGuest attaches the owner's segment twice: for writing and for reading.
func sysvGuest() func() {
	var id int
	await("the owner's segment", func() bool {
		var err error
		id, err = unix.SysvShmGet(segmentKey, 0, 0)
		return err == nil
	})
	writable, readable := get(unix.SysvShmAttach(id, 0, 0)), get(unix.SysvShmAttach(id, 0, unix.SHM_RDONLY))
	go echo(words(writable))
	describe := func() (text string) {
		for line := range strings.Lines(string(get(os.ReadFile("/proc/self/maps")))) {
			if strings.Contains(line, "/SYSV") {
				text += line
			}
		}
		return text
	}
	before := describe()
	return func() {
		equal("the attachments", describe(), before)
		equal("the last byte", readable[len(readable)-1], writable[len(writable)-1])
	}
}
