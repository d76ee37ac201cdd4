// Package held makes what a container holds open, maps, watches or mounts
// work on the target, where CRIU would not find it under the same path.
//
// A Surveyor looks at the source's processes and writes notes. An Arrival reads
// them, gives each file a name on the target, points CRIU's images at it, and
// takes the names away again after the restore. The notes and images are not
// trusted: no path in them leads outside the replacement's own trees and volumes.
package held

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"time"

	"drover.dev/drover/checkpoint/criu/fixups"
	"drover.dev/drover/checkpoint/files"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/state"
)

const (
	notesVersion = 1
	// maxContentBytes bounds the content that one container's notes hold.
	maxContentBytes = 32 << 20
)

var format = state.Notes[notes]{Subject: "open files", Version: notesVersion, MaxBytes: 4 * maxContentBytes}

// notes is what the target must know about one container. Paths are the container's.
type notes struct {
	Version int
	// Binds lists where the container has bind mounts.
	Binds []string
	// SubPaths holds, by mount point, the path in its emptyDir of each subPath mount.
	SubPaths map[string]string
	// StaleMounts is set if a mount shows a file or folder that has been removed.
	StaleMounts bool
	// Edited holds, by mount point, the node's single files that the program may have written to.
	Edited map[string][]byte

	// Modified holds the times, before the dump, of the folders that CRIU works in.
	Modified map[string]time.Time

	Nameless []nameless
	Provided []provided
	Watches  []watch
	// LinkedOnly lists the watches with IN_EXCL_UNLINK, which CRIU drops.
	LinkedOnly []flaggedWatch
	// Unread lists the inotify instances whose queued events the dump drops.
	Unread []proc.Descriptor
}

// nameless is a file that has lost the name under which it was opened. CRIU dumps
// it as external.
type nameless struct {
	ID      fixups.Inode
	MountID int
	// Was is the name that it lost.
	Was string
	// Content is how a regular file is known in its tree.
	Content files.FileID
	IsDir   bool
}

// key is CRIU's name for an external file.
func (n nameless) key() string { return fmt.Sprintf("file[%x:%x]", n.MountID, n.ID.Inode) }

// provided is a regular file of the kubelet's that a process has open or mapped.
type provided struct {
	ID       fixups.Inode
	Path     string
	Content  []byte
	Mode     fs.FileMode
	UID, GID int
}

// flaggedWatch is one instance's watch of an inode.
type flaggedWatch struct {
	Instance proc.Descriptor
	Number   int
	ID       fixups.Inode
}

// watch is an inode that inotify watches.
type watch struct {
	ID fixups.Inode
	// Path is empty for what has been removed, and is still open.
	Path            string
	IsRemovedFolder bool
	// Digest sums up what the watcher sees, if the kubelet provides it.
	Digest [sha256.Size]byte
}
