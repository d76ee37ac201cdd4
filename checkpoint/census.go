package checkpoint

import "drover.dev/drover/checkpoint/proc"

// Census counts what CRIU dumps and restores one by one, inside the pause.
type Census struct {
	Containers, Processes, Threads, Mappings, Sockets, OtherDescriptors int
	// LockedBytes is private memory that CRIU carries whole, although the pre-copy has it too.
	LockedBytes int64
}

// Census looks at the running pod. What ends meanwhile counts as nothing.
func (p Pod) Census() Census {
	c := Census{Containers: len(p.Containers)}
	sockets := map[uint32]bool{}
	for _, pid := range pidsOf(p.Containers) {
		threads, _ := proc.Threads(pid)
		mappings, _ := proc.Mappings(pid)
		status, _ := proc.StatusOf(pid)
		c.Processes, c.Threads, c.Mappings = c.Processes+1, c.Threads+len(threads), c.Mappings+len(mappings)
		c.LockedBytes += int64(min(status.Bytes("VmLck"), status.Bytes("RssAnon")))
		for _, name := range proc.Descriptors(pid) {
			if inode := proc.SocketOf(name); inode != 0 && !sockets[inode] {
				sockets[inode] = true
			} else {
				c.OtherDescriptors++
			}
		}
	}
	c.Sockets = len(sockets)
	return c
}
