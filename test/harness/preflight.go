package harness

import (
	"context"
	"encoding/json"
	"errors"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/internal/cli"
)

// Check runs kubectl drover check, and returns its forecasts for this namespace's pods.
func (s *Space) Check(args ...string) map[string]cli.Forecast {
	s.Helper()
	output, err := cluster.Output(Lab.Kubectl(s.Context(), append([]string{"drover", "check", "-n", s.Namespace, "-o", "json"}, args...)...))
	require.NoError(s, err)
	return s.forecasts(output)
}

func (s *Space) forecasts(reports ...string) map[string]cli.Forecast {
	s.Helper()
	forecasts := map[string]cli.Forecast{}
	for _, output := range reports {
		var report cli.Report
		require.NoError(s, json.Unmarshal([]byte(output), &report))
		for _, forecast := range report.Pods {
			if forecast.Namespace == s.Namespace {
				forecasts[forecast.Pod] = forecast
			}
		}
	}
	return forecasts
}

// CheckEach checks this test's pods. A check of their node would also meet those of other tests.
func (s *Space) CheckEach() map[string]cli.Forecast {
	s.Helper()
	pods := s.Pods()
	outputs := make([]string, len(pods))
	var group errgroup.Group
	group.SetLimit(8)
	for i, pod := range pods {
		group.Go(func() (err error) { outputs[i], err = s.Try("drover", "check", "-o", "json", pod.Name); return err })
	}
	require.NoError(s, group.Wait())
	return s.forecasts(outputs...)
}

func (s *Space) AwaitSelfTest(node *cluster.Machine, want metav1.ConditionStatus) *v1alpha1.MigrationNode {
	s.Helper()
	published := &v1alpha1.MigrationNode{}
	Eventually(s.T, func() error {
		err := API.Get(context.Background(), client.ObjectKey{Name: node.Name}, published)
		return errors.Join(err, Expect(meta.IsStatusConditionPresentAndEqual(published.Status.Conditions, v1alpha1.ConditionReady, want), "%s is not Ready=%s", node.Name, want))
	})
	return published
}
