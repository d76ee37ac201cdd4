package kept

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"

	"github.com/google/renameio/v2"
)

const recordVersion = 1

// Record is a file with a node's reservations. Some nodes empty host-local's folder as they boot, and start pods
// before an agent can reach the API server.
type Record string

type recorded struct {
	Version   int          `json:"version"`
	Folder    HostLocal    `json:"folder"`
	Addresses []netip.Addr `json:"addresses"`
}

// Save writes only if the file would change.
func (r Record) Save(folder HostLocal, reserved []netip.Addr) error {
	text, err := json.Marshal(recorded{recordVersion, folder, slices.SortedFunc(slices.Values(reserved), netip.Addr.Compare)})
	if before, _ := os.ReadFile(string(r)); err != nil || slices.Equal(before, text) {
		return err
	}
	return renameio.WriteFile(string(r), text, 0o600)
}

// Restore makes the saved reservations again.
func (r Record) Restore() error {
	text, err := os.ReadFile(string(r))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	var saved recorded
	if err := errors.Join(err, json.Unmarshal(text, &saved)); err != nil {
		return fmt.Errorf("read %s: %w", r, err)
	}
	if saved.Version != recordVersion {
		return fmt.Errorf("%s has version %d, and this release knows %d", r, saved.Version, recordVersion)
	}
	return saved.Folder.locked(func(leases map[netip.Addr]Lease) error { return saved.Folder.mark(saved.Addresses, leases) })
}
