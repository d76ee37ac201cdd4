package responder

import (
	"encoding/binary"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"drover.dev/drover/network/flows"
	"drover.dev/drover/network/kernel"
)

// MarkKubelet sets Kubelet on the flows whose other socket is the kubelet's.
func (r *Responder) MarkKubelet(all []flows.Flow) error {
	const diagCgroupID = 21 // INET_DIAG_CGROUP_ID
	answers, err := kernel.Do(unix.NETLINK_SOCK_DIAG, kernel.Collect(all, func(f flows.Flow) kernel.Request {
		return kernel.DiagRequest(f.Far.Reverse())
	}))
	if err != nil {
		return fmt.Errorf("look for the kubelet's connections: %w", err)
	}
	findKubelet := sync.OnceValues(r.findKubelet)
	for i, a := range answers {
		if len(a.Messages) == 0 || kernel.DecodeSocket(a.Messages[0]).Remote() != all[i].Far.Src {
			continue
		}
		kubelet, err := findKubelet()
		if err != nil {
			return err
		}
		cgroup := kernel.Find(kernel.DecodeSocket(a.Messages[0]).Attributes, diagCgroupID)
		all[i].Kubelet = cgroup != nil && binary.NativeEndian.Uint64(cgroup) == kubelet
	}
	return nil
}
