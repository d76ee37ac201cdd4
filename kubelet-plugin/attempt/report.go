package attempt

import (
	"context"
	"encoding/json"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

// Report is one of the two agents' reports.
type Report interface {
	v1alpha1.SourceReport | v1alpha1.TargetReport
}

// Publish replaces this node's report. It tries until that is done, or the
// attempt or ctx is over.
func Publish[R Report](ctx context.Context, h Handle, report R) {
	_ = Retry(ctx, "publish a report", func() error {
		err := PublishOnce(ctx, h, report)
		if err != nil && h.confirmOver(ctx) == nil {
			return nil
		}
		return err
	})
}

// PublishOnce replaces this node's report, unless the attempt has passed.
func PublishOnce[R Report](ctx context.Context, h Handle, report R) error {
	return h.patch(ctx, operation{"test", "/status/attempt", h.Number}, operation{"add", "/status/" + string(h.Role), report})
}

// AmendEndedSessions changes that count in the source's report. It works also once a sequential move has gone on to its next attempt.
func (h Handle) AmendEndedSessions(ctx context.Context, count int32) error {
	return h.patch(ctx, operation{"test", "/status/source/attempt", h.Number}, operation{"add", "/status/source/endedSessions", count})
}

type operation struct {
	Op    string `json:"op"`
	Path  string `json:"path"`
	Value any    `json:"value"`
}

func (h Handle) patch(ctx context.Context, condition, change operation) error {
	patch, err := json.Marshal([]operation{{"test", "/metadata/uid", h.UID}, condition, change})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	m := &v1alpha1.PodMigration{}
	m.Namespace, m.Name = h.Name.Namespace, h.Name.Name
	return h.Cluster.API().Status().Patch(ctx, m, client.RawPatch(types.JSONPatchType, patch))
}
