package preflight

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/internal/errclass"
)

// largestMessage is the size of the largest System V message that CRIU restores.
const largestMessage = 8192

// inspectIPC looks at the IPC namespace, which all the pod's containers share.
func (f *Findings) inspectIPC(pod checkpoint.Pod) error {
	pid, err := pod.Containers[0].Bundle.Pid()
	if err != nil {
		return err
	}
	if queues, _ := os.ReadDir(fmt.Sprintf("/proc/%d/root/dev/mqueue", pid)); len(queues) > 0 {
		f.Add(errclass.SysVIPC, "the pod has the POSIX message queue %q", "/"+queues[0].Name())
	}
	return proc.InNamespace(fmt.Sprintf("/proc/%d/ns/ipc", pid), func() error {
		// CRIU attaches a segment and detaches it again, which would then remove it.
		if len(ipcTable("shm")) > 0 && kernelSetting("shm_rmid_forced") != 0 {
			f.Add(errclass.SysVIPC, "the pod has System V shared memory, and kernel.shm_rmid_forced is set")
		}
		for _, queue := range ipcTable("msg") {
			const idColumn, bytesColumn = 1, 3
			if bytes, _ := strconv.Atoi(queue[bytesColumn]); bytes > largestMessage && kernelSetting("msgmax") > largestMessage {
				f.addPassing(errclass.SysVIPC, "System V message queue %s may hold a message of more than %d bytes, which kernel.msgmax allows", queue[idColumn], largestMessage)
			}
		}
		return nil
	})
}

// ipcTable returns no rows on a kernel without System V IPC.
func ipcTable(kind string) (rows [][]string) {
	table, _ := os.ReadFile("/proc/sysvipc/" + kind)
	_, body, _ := strings.Cut(string(table), "\n")
	for line := range strings.Lines(body) {
		rows = append(rows, strings.Fields(line))
	}
	return rows
}

func kernelSetting(name string) int {
	text, _ := os.ReadFile("/proc/sys/kernel/" + name)
	value, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return value
}
