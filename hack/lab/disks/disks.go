// Package disks is the lab's CSI driver, a stand-in for a cloud's block storage. A disk is an ext4 image, and each
// attachment a loop device with a page cache of its own, so that a node sees only what the last one wrote out.
// The nodes that share a ReadWriteMany disk share one device. An inline volume is an empty folder.
package disks

import (
	"encoding/json"
	"os"
	"time"
)

// Driver is the name of the CSIDriver and of its provisioner.
const Driver = "disks.lab.drover.dev"

// deviceKey names the loop device in a VolumeAttachment's metadata.
const deviceKey = "device"

// Event is a line of the driver's output.
type Event struct {
	Time time.Time
	// Disk is the name of the PersistentVolume.
	Disk string
	// Verb is attach, mount, unmount or detach.
	Verb, Node string
}

func report(disk, verb, node string) error {
	return json.NewEncoder(os.Stdout).Encode(Event{time.Now(), disk, verb, node})
}
