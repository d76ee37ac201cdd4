package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

const drainPollInterval = 300 * time.Millisecond

// DrainRequest is a NodeDrain's spec, with the parts that a user types as text.
type DrainRequest struct {
	Spec v1alpha1.NodeDrainSpec
	// Start and Deadline are each a time in RFC 3339, or a duration from now.
	Start, Deadline string
	Window          time.Duration
	Selector        string
	// Fallback is matched without regard to case.
	Fallback string
	Wait     bool
}

func (r DrainRequest) spec(now time.Time) (spec v1alpha1.NodeDrainSpec, err error) {
	spec = r.Spec
	spec.NodeName, spec.WindowSeconds = strings.TrimPrefix(spec.NodeName, "node/"), int32(r.Window.Seconds())
	for _, fallback := range []v1alpha1.Fallback{v1alpha1.FallbackAuto, v1alpha1.FallbackHandoff, v1alpha1.FallbackEvict, v1alpha1.FallbackNone} {
		if strings.EqualFold(r.Fallback, string(fallback)) {
			spec.Fallback = fallback
		}
	}
	switch {
	case spec.Fallback == "":
		return spec, fmt.Errorf("--fallback must be Auto, Handoff, Evict or None, not %q", r.Fallback)
	case spec.Concurrency < 1:
		return spec, fmt.Errorf("--concurrency must be at least 1, not %d", spec.Concurrency)
	case r.Window != 0 && r.Window < time.Second:
		return spec, fmt.Errorf("--window must be at least 1s, not %v", r.Window)
	}
	if r.Selector != "" {
		if spec.PodSelector, err = metav1.ParseToLabelSelector(r.Selector); err != nil {
			return spec, fmt.Errorf("--selector: %w", err)
		}
	}
	var startErr error
	spec.StartTime, startErr = moment("--start", r.Start, now)
	spec.Deadline, err = moment("--deadline", r.Deadline, now)
	if err == nil && spec.Deadline != nil && !spec.Deadline.After(now) {
		err = fmt.Errorf("--deadline %s has passed", r.Deadline)
	}
	return spec, errors.Join(startErr, err)
}

func moment(flag, text string, now time.Time) (*metav1.Time, error) {
	if text == "" {
		return nil, nil
	}
	if duration, err := time.ParseDuration(text); err == nil {
		return new(metav1.NewTime(now.Add(duration))), nil
	}
	at, err := time.Parse(time.RFC3339, text)
	if err != nil {
		return nil, fmt.Errorf("%s must be a duration such as 2m or a time such as 2027-01-31T02:00:00Z, not %q", flag, text)
	}
	return new(metav1.NewTime(at)), nil
}

// Drain creates a NodeDrain and shows it until its end. It returns an error unless that
// succeeded. An interrupt leaves the drain running; a dry run is deleted again.
func Drain(ctx context.Context, api client.Client, request DrainRequest, table *DrainTable) (err error) {
	spec, err := request.spec(time.Now())
	if err != nil {
		return err
	}
	drain := &v1alpha1.NodeDrain{ObjectMeta: metav1.ObjectMeta{GenerateName: nameStem(spec.NodeName)}, Spec: spec}
	if err := api.Create(ctx, drain); err != nil {
		return orNotInstalled(err)
	}
	key, created := client.ObjectKeyFromObject(drain), time.Now()
	defer func() {
		// Left alone, it would drain the node whenever the controller came back.
		if spec.DryRun || errors.Is(err, errNoController) {
			err = errors.Join(err, remove(ctx, api, drain))
		}
	}()
	if !spec.DryRun {
		_, _ = fmt.Fprintf(table.Out, "nodedrain.drover.dev/%s created\n", key.Name)
		if !request.Wait {
			return nil
		}
	}
	err = wait.PollUntilContextCancel(ctx, drainPollInterval, false, func(ctx context.Context) (bool, error) {
		seen := &v1alpha1.NodeDrain{}
		if err := api.Get(ctx, key, seen); err != nil {
			return false, err
		}
		if drain = seen; drain.Status.Phase == "" && time.Since(created) > pickupTimeout {
			return false, errNoController
		}
		table.show(&drain.Status, spec.DryRun)
		return drain.Status.Phase.Final(), nil
	})
	switch {
	case apierrors.IsNotFound(err):
		return errors.New("the NodeDrain was deleted")
	case err != nil && !spec.DryRun && !errors.Is(err, errNoController):
		return fmt.Errorf("stopped watching (%w), but the drain goes on; to cancel it: kubectl delete nodedrain %s", err, key.Name)
	case err == nil && drain.Status.Phase == v1alpha1.PhaseFailed:
		return fmt.Errorf("%s: %s", drain.Status.Reason, printable(drain.Status.Message))
	}
	return err
}

// DrainTable prints a drain's pods. On a terminal that has room for it the table is redrawn
// in place. Elsewhere each new outcome has a line, and the table comes at the end.
type DrainTable struct {
	Out io.Writer
	// Width and Height are the terminal's, or 0 if Out is none.
	Width, Height int

	drawn   int
	printed map[string]string
}

func (t *DrainTable) show(status *v1alpha1.NodeDrainStatus, dryRun bool) {
	var text strings.Builder
	if t.drawn > 0 {
		fmt.Fprintf(&text, "\x1b[%dA\x1b[J", t.drawn)
	}
	t.drawn = 0
	switch lines := tableOf(status, dryRun); {
	case status.Phase.Final():
		text.WriteString(strings.Join(lines, "\n") + "\n")
		for _, pod := range status.Pods {
			if pod.Message != "" && (pod.Reason != "" || pod.Outcome == v1alpha1.OutcomeBlocked) {
				fmt.Fprintf(&text, "\n%s/%s: %s\n", pod.Namespace, pod.Name, printable(pod.Message))
			}
		}
	case len(lines) < t.Height:
		for _, line := range lines {
			text.WriteString(clip(line, t.Width) + "\n")
		}
		t.drawn = len(lines)
	case !dryRun:
		t.writeChanges(&text, status)
	}
	_, _ = io.WriteString(t.Out, text.String()) // A closed pipe is no reason to stop following.
}

func (t *DrainTable) writeChanges(text *strings.Builder, status *v1alpha1.NodeDrainStatus) {
	if t.printed == nil {
		t.printed = map[string]string{}
	}
	write := func(key, line string) {
		if t.printed[key] != line {
			t.printed[key] = line
			text.WriteString(printable(line) + "\n")
		}
	}
	if status.Phase != "" && status.Remaining == 0 {
		write("", status.Message)
	}
	for _, pod := range status.Pods {
		line := strings.TrimSpace(fmt.Sprintf("%s/%s: %s %s", pod.Namespace, pod.Name, pod.Outcome, pod.Reason))
		if pod.Outcome == v1alpha1.OutcomeBlocked {
			line += ": " + pod.Message
		}
		if pod.Outcome != v1alpha1.OutcomeWaiting {
			write(string(pod.UID), line)
		}
	}
}

func tableOf(status *v1alpha1.NodeDrainStatus, dryRun bool) []string {
	rows := "NAMESPACE\tPOD\tOUTCOME\tNODE\tPAUSE\tREASON"
	if dryRun {
		rows += "\tKUBECTL DRAIN"
	}
	for _, pod := range status.Pods {
		rows += "\n" + row(pod.Namespace, pod.Name, string(pod.Outcome), pod.TargetNode, pause(pod.FrozenMilliseconds), string(pod.Reason))
		if dryRun {
			rows += "\t" + row(string(pod.OnEviction))
		}
	}
	return strings.Split(printable(aligned(rows)+status.Message), "\n")
}
