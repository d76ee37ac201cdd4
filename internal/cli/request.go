package cli

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

// BadInput is an error in what the user has typed. Nothing has been created.
type BadInput struct{ error }

// BadInputf names the argument that is at fault.
func BadInputf(format string, args ...any) error { return BadInput{fmt.Errorf(format, args...)} }

// Request is how the user wants a pod moved. What it leaves out is the policy's to say.
type Request struct {
	// Spec has the fields that need no reading.
	Spec       v1alpha1.PodMigrationSpec
	TargetNode string
	// Strategy is matched without regard to case.
	Strategy string
	// Deadline is a time in RFC 3339, or a duration from now.
	Deadline          string
	Timeout, CoolDown time.Duration
	// These are nil unless the user has said.
	MaxPause         *time.Duration
	ResetConnections *bool
	SuspendIfNoRoom  bool
	// Detach leaves the move to itself once it is created.
	Detach bool
}

func (r Request) spec() (spec v1alpha1.PodMigrationSpec, err error) {
	spec = r.Spec
	spec.TargetNode, spec.TimeoutSeconds = strings.TrimPrefix(r.TargetNode, "node/"), int32(math.Ceil(r.Timeout.Seconds()))
	spec.Strategy = oneOf(r.Strategy, v1alpha1.StrategyAuto, v1alpha1.StrategyLive, v1alpha1.StrategyHandoff)
	switch {
	case r.Timeout <= 0 || r.Timeout > maxTimeout:
		return spec, BadInputf("--timeout must be above 0 and at most %v, not %v", maxTimeout, r.Timeout)
	case r.CoolDown < 0 || r.CoolDown > maxTimeout:
		return spec, BadInputf("--cool-down must be from 0 to %v, not %v", maxTimeout, r.CoolDown)
	case spec.TargetNode != "" && validation.IsDNS1123Subdomain(spec.TargetNode) != nil:
		return spec, BadInputf("--to %q is not a valid node name", r.TargetNode)
	case spec.Strategy == "" && r.Strategy != "":
		return spec, BadInputf("--strategy must be Auto, Live or Handoff, not %q", r.Strategy)
	case r.MaxPause != nil && *r.MaxPause <= 0:
		return spec, BadInputf("--max-pause must be above 0, such as 500ms, not %v", *r.MaxPause)
	case r.MaxPause != nil:
		spec.MaxPause = &metav1.Duration{Duration: *r.MaxPause}
	}
	if r.ResetConnections != nil {
		if spec.Connections = v1alpha1.ConnectionsKeep; *r.ResetConnections {
			spec.Connections = v1alpha1.ConnectionsReset
		}
	}
	if spec.CoolDownSeconds = int32(r.CoolDown.Seconds()); r.SuspendIfNoRoom {
		spec.Store = v1alpha1.StoreSuspendIfNoRoom
	}
	spec.Deadline, err = deadline(r.Deadline, time.Now())
	return spec, err
}

// specFor also finds the target.
func (r Request) specFor(ctx context.Context, api client.Reader) (v1alpha1.PodMigrationSpec, error) {
	spec, err := r.spec()
	if err == nil && spec.TargetNode != "" {
		err = requireObject(ctx, api, "--to", client.ObjectKey{Name: spec.TargetNode}, &corev1.Node{})
	}
	return spec, err
}

// requireObject leaves the judgement to the controller if the user may not read what the flag names.
func requireObject(ctx context.Context, api client.Reader, flag string, key client.ObjectKey, object client.Object) error {
	err := api.Get(ctx, key, object)
	if apierrors.IsNotFound(err) {
		return BadInputf("%s: %w", flag, err)
	} else if apierrors.IsForbidden(err) {
		return nil
	}
	return orNotInstalled(err)
}

// oneOf returns the word that the text spells in any case, or nothing.
func oneOf[Word ~string](text string, words ...Word) Word {
	if i := slices.IndexFunc(words, func(word Word) bool { return strings.EqualFold(text, string(word)) }); i >= 0 {
		return words[i]
	}
	return ""
}

func deadline(text string, now time.Time) (*metav1.Time, error) {
	at, err := moment("--deadline", text, now)
	if at != nil && !at.After(now) {
		return nil, BadInputf("--deadline %s has passed", text)
	}
	return at, err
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
		return nil, BadInputf("%s must be a duration such as 2m or a time such as 2027-01-31T02:00:00Z, not %q", flag, text)
	}
	return new(metav1.NewTime(at)), nil
}
