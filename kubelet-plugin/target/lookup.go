package target

import (
	"crypto/ed25519"

	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	agentv1 "drover.dev/drover/proto/agent/v1"
	"drover.dev/drover/transfer"
)

func (t *Target) add(r *receiver, record journal.Record) {
	t.mu.Lock()
	defer t.mu.Unlock()
	r.pod, r.sourceKey = record.Pod.UID, record.Peer.Key
	t.all[record.Attempt] = r
}

// Forget is for an attempt that is over.
func (t *Target) Forget(id attempt.ID) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.all, id.Key())
}

func (t *Target) find(matches func(*receiver) bool) (*receiver, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, r := range t.all {
		if matches(r) {
			return r, true
		}
	}
	return nil, false
}

// Expects implements transfer.Receivers.
func (t *Target) Expects(key ed25519.PublicKey) bool {
	_, found := t.find(func(r *receiver) bool { return r.sourceKey.Equal(key) })
	return found
}

// Find implements transfer.Receivers.
func (t *Target) Find(id *agentv1.Attempt) (transfer.Receiver, bool) {
	return t.find(func(r *receiver) bool { return string(r.UID) == id.GetMigrationUid() && r.Number == id.GetNumber() })
}
