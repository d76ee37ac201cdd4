package fixups

import (
	"math"
	"os/exec"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/inventory"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/netdev"

	"drover.dev/drover/checkpoint/criu/image"
)

// runcNetworkKey is the name under which a restoring runc hands CRIU the pod's network namespace.
const runcNetworkKey = "extRootNetNS"

var networkHeader = image.Header{0x54564319, 0x55933752}

// RefreshKernelFacts has a CRIU that was just upgraded probe the kernel here, and not in a pod's
// network. It keeps what it finds for the whole node. If it fails, the dump will say why.
func RefreshKernelFacts() { _ = exec.Command("criu", "check", "--feature", "uffd").Run() }

// MarkNetworkExternal makes the images of a dump that ran inside the pod's network namespace say
// what they would if it had run outside. From there CRIU walks the node's whole conntrack table
// for entries that Drover drops.
func MarkNetworkExternal(dir image.Dir) error {
	var id uint32
	err := image.EditInventory(dir, func(entry *inventory.InventoryEntry) {
		// A restore leaves a process in CRIU's own namespace if both have one ID.
		if own := entry.GetRootIds(); own != nil {
			id, own.NetNsId = own.GetNetNsId(), new(uint32(math.MaxInt32))
		}
	})
	if err != nil {
		return err
	}
	return image.Write(dir.File("netns-%d", id), networkHeader, []*netdev.NetnsEntry{{ExtKey: new(runcNetworkKey)}})
}
