package flows

import (
	"errors"
	"fmt"
	"slices"

	"drover.dev/drover/network"
	"drover.dev/drover/network/kernel"
)

// ForgetClosed removes a pod's entries of TCP connections that have ended. Conntrack keeps them for days if it was turned off
// before it saw the end, as it is after each of a standby's checkpoints.
func ForgetClosed(pod network.Pod) error {
	err := pod.Enter(func() error {
		entries, err := kernel.ListEntries()
		if err != nil {
			return err
		}
		isOwn := func(t network.Tuple) bool {
			return t.Src.Addr().IsLoopback() || slices.Contains(pod.Addrs, t.Src.Addr())
		}
		var sent []network.Tuple
		for _, e := range entries {
			if e.Original.Protocol != network.TCP || e.Reply != e.Original.Reverse() || e.Status&kernel.StatusFixedTimeout != 0 {
				continue
			} else if isOwn(e.Original) {
				sent = append(sent, e.Original)
			} else if isOwn(e.Reply) {
				sent = append(sent, e.Reply)
			}
		}
		found, err := kernel.FindSockets(sent)
		var closed []network.Tuple
		for i, socket := range found {
			if socket == kernel.NoSocket {
				closed = append(closed, sent[i])
			}
		}
		return errors.Join(err, kernel.RemoveEntries(closed))
	})
	if network.IgnoreGone(err) != nil {
		return fmt.Errorf("forget closed connections: %w", err)
	}
	return nil
}
