package agent

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"path/filepath"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"drover.dev/drover/checkpoint"
	"drover.dev/drover/kubelet-plugin/cluster"
	"drover.dev/drover/kubelet-plugin/connections"
	"drover.dev/drover/kubelet-plugin/journal"
	"drover.dev/drover/kubelet-plugin/orders"
)

const (
	summaryVersion  = 1
	maxSummaryBytes = 256 << 20
	// storedPollInterval is for a node that the PodMigration may no longer name, and so cannot watch it.
	storedPollInterval = 500 * time.Millisecond
)

var summaryPart = checkpoint.Part{Kind: checkpoint.PartFiles, Name: "summary of the pod"}

// summary is the last part of a stored checkpoint. It has what a source would tell a target in calls.
type summary struct {
	Version int `json:"version"`
	// Images holds the image ID of each container.
	Images         map[string]string  `json:"images"`
	BoundAddresses []string           `json:"boundAddresses"`
	NetworkSetup   []byte             `json:"networkSetup"`
	Connections    connections.Stored `json:"connections"`
	// FrozenAt is by the source's clock.
	FrozenAt time.Time `json:"frozenAt"`
}

func (s summary) send(ctx context.Context, sink checkpoint.Sink) error {
	s.Version = summaryVersion
	return sink(ctx, summaryPart, func(w io.Writer) error { return json.NewEncoder(w).Encode(s) })
}

func readSummary(spool *checkpoint.Spool) (s summary, err error) {
	file, err := spool.Open(summaryPart)
	if err != nil {
		return s, err
	}
	defer func() { _ = file.Close() }()
	if err := json.NewDecoder(io.LimitReader(file, maxSummaryBytes)).Decode(&s); err != nil {
		return s, fmt.Errorf("read the stored checkpoint's summary, of at most %d bytes: %w", maxSummaryBytes, err)
	}
	if s.Version != summaryVersion {
		return s, fmt.Errorf("the stored checkpoint's summary has version %d, and this release reads only %d", s.Version, summaryVersion)
	}
	return s, nil
}

// spoolDir has a name that no container's folder beside it can have.
func (a *agent) spoolDir(attempt journal.Attempt) string {
	return filepath.Join(a.stagingDir(attempt), ".stored")
}

// awaitCheckpointUnneeded returns nil once the API server itself says so.
func awaitCheckpointUnneeded(ctx context.Context, attempt cluster.Attempt) error {
	return wait.PollUntilContextCancel(ctx, storedPollInterval, true, func(ctx context.Context) (bool, error) {
		m, err := attempt.Fetch(ctx)
		return err == nil && !orders.CheckpointNeeded(m, attempt.Number), nil
	})
}
